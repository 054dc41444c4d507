"""Buffers cost little in a step, and no write to one is missed."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._engine.buffers import Buffers
from support.plain import assert_same_run, weights
from support.tasks import Mlp, table

SIZE = 1 << 14


def take_step(buffers, *forward_passes):
    buffers.begin_step()
    for index, forward in enumerate(forward_passes):
        forward()
        if index == 0:
            buffers.keep()
        buffers.rewind()
    changed = {name: buffers.kept_layout(name) for name, flag in buffers.changes().items() if flag}
    buffers.commit(changed, 0, Group(), torch.device("cpu"))
    return list(changed)


def kernels_of(work):
    """The operators that `work` calls itself, without those that only make a view."""
    with torch.profiler.profile(acc_events=True) as profiler:
        work()
    called = Counter(event.name for event in profiler.events() if not event.cpu_parent)
    return {
        name: count for name, count in called.items() if "copy" in name or "clone" in name or "::ne" in name
    }


def with_table():
    """Its buffer has been constant for some steps."""
    module = nn.Module()
    module.register_buffer("table", torch.zeros(SIZE))
    buffers = Buffers(module)
    for _ in range(2):
        take_step(buffers, lambda: None)
    return module, buffers


def test_the_copies_of_many_small_buffers_are_joined():
    def kernels(layers):
        buffers = Buffers(nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers))))
        take_step(buffers, lambda: None)
        return kernels_of(lambda: take_step(buffers, lambda: None))

    assert kernels(20) == kernels(1) != {}


WRITES = {
    "in place": lambda module: module.table.add_(1),
    "through data": lambda module: module.table.data.add_(1),
    "through NumPy": lambda module: module.table.numpy().__iadd__(1),
    "by a kernel": lambda module: F.batch_norm(
        module.table.expand(2, -1) + 1, module.table, torch.ones(SIZE), training=True, momentum=1
    ),
    "assigned": lambda module: setattr(module, "table", module.table + 1),
    "data assigned": lambda module: setattr(module.table, "data", module.table + 1),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_late_write_to_a_large_buffer_is_kept_once(how):
    def write():
        WRITES[how](module)

    module, buffers = with_table()
    assert take_step(buffers, lambda: None, write) == []
    assert module.table.eq(0).all()
    take_step(buffers, lambda: None)
    write()  # This is what run_step may do.
    assert take_step(buffers, write, write) == ["table"]
    assert module.table.eq(2).all()


def test_a_large_buffer_may_grow_in_place():
    module, buffers = with_table()
    assert take_step(buffers, lambda: module.table.resize_(2 * SIZE).fill_(1)) == ["table"]
    assert module.table.tolist() == [1] * 2 * SIZE


def test_a_write_through_an_older_numpy_view_is_noticed():
    module, buffers = with_table()
    view = module.table.numpy()
    take_step(buffers, lambda: None)
    assert take_step(buffers, lambda: view.__iadd__(1), lambda: view.__iadd__(1)) == ["table"]
    assert module.table.eq(1).all()


class RarelyWritten(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(SIZE))

    def compute_loss(self, batch):
        if 36 in batch["id"] or 21 in batch["id"]:  # Only the first is in a step's first micro-batch.
            self.table.data[-5:] += 1
        return super().compute_loss({**batch, "x": batch["x"] + self.table[-5:]})


def test_a_rare_write_to_a_large_buffer_reaches_every_worker(fit):
    result = fit(RarelyWritten, table(), workers=2)
    assert weights(RarelyWritten, result.checkpoint)["table"][-6:].tolist() == [0, 2, 2, 2, 2, 2]
    assert_same_run(result, fit(RarelyWritten, table()), RarelyWritten)
