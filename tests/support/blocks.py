"""Tasks whose weights are just large enough to be sharded."""

import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt
from support.tasks import adamw

WIDTH = 317  # Its square is over the least that is sharded, and neither 2, 3 nor 4 workers divide it.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.linear(self.norm(hidden)).tanh()


class Blocks(rt.Task):
    """An embedding, blocks, and a head that reads the embedding from outside its module."""

    def __init__(self, optimizer=adamw, depth=3):
        super().__init__()
        torch.manual_seed(7)  # so that a plain loop can build the same weights
        self.optimizer = optimizer
        self.embedding, self.inlet = nn.Embedding(320, WIDTH), nn.Linear(5, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def run_blocks(self, hidden, batch):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def logits(self, batch):
        hidden = self.embedding(batch["id"]) + self.inlet(batch["x"].to(self.inlet.weight.dtype))
        return self.run_blocks(hidden, batch) @ self.embedding.weight.T

    def compute_loss(self, batch):
        return F.cross_entropy(self.logits(batch), batch["y"])

    def predict_step(self, batch):
        return {"label": self.logits(batch).argmax(1)}

    def configure_optimizers(self, total_steps):
        return self.optimizer([each for each in self.parameters() if each.requires_grad])


class Routed(Blocks):
    """Each three rows take a route of their own, in which blocks are skipped, repeated or in another order."""

    ROUTES = ((0, 1, 2), (2, 1, 0), (1, 1, 0, 1), (), (0,), (2, 0), (0, 2, 0))

    def run_blocks(self, hidden, batch):
        routes, result = batch["id"] // 3 % len(self.ROUTES), torch.zeros_like(hidden)
        for route in routes.cpu().unique().tolist():
            rows = hidden
            for number in self.ROUTES[route]:
                rows = self.blocks[number](rows)
            result = result + rows * (routes == route)[:, None]
        return result


def muon_and_adamw(parameters):
    matrices = [each for each in parameters if each.ndim == 2]
    others = [each for each in parameters if each.ndim != 2]
    return {"matrices": torch.optim.Muon(matrices, lr=0.01, ns_steps=1), "others": adamw(others)}
