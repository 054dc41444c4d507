"""Small tasks and tables."""

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt


def table(rows=50, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 5)) + np.linspace(0, 2, rows)[:, None]  # skewed, so that order matters
    y = (x @ np.linspace(-1, 1, 15).reshape(5, 3) + random.normal(size=(rows, 3))).argmax(1)
    return pa.table({"id": np.arange(rows), "x": list(x), "y": y})


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1)


class Mlp(rt.Task):
    def __init__(self, optimizer=sgd, schedule=None, width=16):
        super().__init__()
        self.optimizer, self.schedule = optimizer, schedule
        torch.manual_seed(7)  # so that a plain loop can build the same weights
        self.net = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch["x"]), batch["y"])

    def predict_step(self, batch):
        return {"logits": self.net(batch["x"])}

    def configure_optimizers(self, total_steps):
        optimizer = self.optimizer(self.parameters())
        return (optimizer, self.schedule(optimizer, total_steps)) if self.schedule else optimizer


class Wide(Mlp):
    """Nearly all of it is one embedding. The sizes are in bytes, at float32."""

    WEIGHTS = 400_000 * 5 * 4
    MOMENTS = 2 * WEIGHTS

    def __init__(self):
        super().__init__(adamw)
        self.embedding = nn.Embedding(400_000, 5)

    def compute_loss(self, batch):
        return super().compute_loss({**batch, "x": self.embedding(batch["id"] * 8000).to(batch["x"])})


class Noisy(rt.Task):
    """Everything that could come to depend on the cluster: dropout, BatchNorm, noise, a schedule, a metric."""

    def __init__(self, lr=0.02, dropout=0.3):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Linear(5, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3)
        )

    def collate(self, columns):
        if self.training:
            columns["x"] += np.random.normal(scale=0.1, size=columns["x"].shape)
        return super().collate(columns)

    def compute_loss(self, batch):
        logits = self.net(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"]), "accuracy": (logits, batch["y"])}

    def configure_optimizers(self, total_steps):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=total_steps)

    def configure_metrics(self):
        from torchmetrics import Accuracy

        return {"accuracy": Accuracy("multiclass", num_classes=3)}


class SplitMlp(Mlp):
    """Its first layer stays on the CPU."""

    def place(self, device):
        self.net[2].to(device)

    def compute_loss(self, batch):
        hidden = self.net[:2](batch["x"].cpu()).to(batch["x"].device)
        return F.cross_entropy(self.net[2](hidden), batch["y"])
