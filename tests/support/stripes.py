"""A small task of many stripes, whose weights arrive during the next forward pass as a large one's do."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raytrainer._engine.strategies import owners
from support.pool import PoolWorkerGroup
from support.tasks import Mlp, adamw

late_weights = []
"""In a worker: the names of the weights that had not arrived when each forward pass began."""


@contextmanager
def small_stripes(pool):
    """Inside, every layer is a stripe, and the workers take several steps in one call."""
    usual = owners._MIN_STRIPE_SIZE, owners._MIN_MESSAGE_SIZE
    pool.ask(dict.fromkeys(range(pool.size), lambda _: _set_sizes((1, 1))))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PoolWorkerGroup, "steps_per_call", 8)
            yield
    finally:
        pool.ask(dict.fromkeys(range(pool.size), lambda _: _set_sizes(usual)))


def ever_late(fit):
    """The modules of which rank 0 has begun a forward pass without a weight."""
    names = fit.worker_group.inspect(late_names)[0]
    return {name.rpartition(".")[0] for name in names}


def _set_sizes(sizes):
    owners._MIN_STRIPE_SIZE, owners._MIN_MESSAGE_SIZE = sizes
    late_weights.clear()
    torch.compiler.reset()  # What an earlier test has compiled would stop the overlap.


def late_names(_):
    return set().union(*late_weights)


class Block(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden)  # `compile` skips the methods of torch's own modules.


class Layers(Mlp):
    BLOCKS = 8

    def __init__(self):
        super().__init__(adamw)
        del self.net
        self.head = nn.Linear(12, 12)  # It is registered first and used last.
        self.blocks = nn.ModuleList(Block(12, 12) for _ in range(self.BLOCKS))
        self.inlet = nn.Linear(5, 12)

    def configure_optimizers(self, total_steps):
        self.note = SimpleNamespace(weights=list(self.named_parameters()))
        return super().configure_optimizers(total_steps)

    def run_blocks(self, hidden, batch):
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return hidden

    def compute_loss(self, batch):
        # Asking the modules for their weights would wait for them.
        late_weights.append({name for name, each in self.note.weights if type(each) is not nn.Parameter})
        return F.cross_entropy(self.head(self.run_blocks(self.inlet(batch["x"]), batch)), batch["y"])


ALL_LAYERS = {"head", "inlet", *(f"blocks.{number}" for number in range(Layers.BLOCKS))}
