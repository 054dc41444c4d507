"""The estimate of each worker's memory, against real optimizers and the tensors that workers really hold."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from raytrainer._engine.memory.state_sizes import state_bytes
from raytrainer._engine.optim import named
from support.blocks import WIDTH, Blocks, muon_and_adamw
from support.memory import estimate_of
from support.tasks import Mlp, adamw, table

MATRIX = WIDTH * WIDTH * 8


def bytes_in(state):
    return sum(each.nbytes for each in state.values() if isinstance(each, torch.Tensor) and each.ndim)


@pytest.mark.parametrize(
    "make",
    [
        *sorted(named._BY_ELEMENT | named._BY_TENSOR, key=str),
        partial(optim.SGD, momentum=0.9),
        partial(optim.AdamW, amsgrad=True),
        partial(optim.RMSprop, momentum=0.9, centered=True),
    ],
)
def test_the_state_of_each_torch_optimizer_has_the_size_in_the_table(make):
    sparse = make is optim.SparseAdam
    for shape in [(6, 5)] if make is optim.Muon else [(6, 5), (7,), (2, 3, 4)]:
        optimizer = make([parameter := nn.Parameter(torch.ones(shape, dtype=torch.float32))])
        expected = state_bytes(optimizer, optimizer.param_groups[0], parameter, sparse=sparse)
        parameter.grad = parameter.detach().to_sparse() if sparse else parameter.detach().clone()
        optimizer.step()
        assert bytes_in(optimizer.state[parameter]) == expected


class PartlyFrozen(Blocks):
    """It notes the gradients that its optimizers are given."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.blocks[1].requires_grad_(False)

    def configure_optimizers(self, total_steps):
        def note(optimizer, *_):
            given = [p.grad for group in optimizer.param_groups for p in group["params"]]
            optimizer.gradient_bytes = sum(each.nbytes for each in given if each is not None)

        returned = super().configure_optimizers(total_steps)
        for each in named.read_optimizers(returned).values():
            each.optimizer.register_step_pre_hook(note)
        return returned


def held(worker):
    """The bytes of a worker's weights, of its state, and of the gradients in its largest update."""
    engine = worker.engine
    sharded = engine.strategy._model.weights if engine.has_sharded_weights else {}
    whole = sum(each.nbytes for name, each in engine.task.named_parameters() if name not in sharded)
    optimizers = [each.optimizer for each in engine.optimizers.values()]
    return (
        whole + sum(each.own_flat.nbytes for each in sharded.values()),
        sum(bytes_in(state) for each in optimizers for state in each.state.values()),
        max(getattr(each, "gradient_bytes", 0) for each in optimizers),
    )


@pytest.mark.parametrize(
    ("optimize", "optimizer", "bitwise"),
    [
        ("main", adamw, False),
        ("sharded", adamw, False),
        ("sharded", muon_and_adamw, True),
        ("fully_sharded", adamw, False),
        ("fully_sharded", adamw, True),
        ("fully_sharded", muon_and_adamw, False),
    ],
)
def test_it_gives_the_bytes_that_each_rank_holds_after_a_step(fit, optimize, optimizer, bitwise):
    task = partial(PartlyFrozen, optimizer)
    fit(task, table(), steps=1, workers=3, optimize=optimize, bitwise=bitwise)
    real, estimate = fit.worker_group.inspect(held), estimate_of(task(), optimize, bitwise=bitwise)
    expected = [each.host for each in estimate.by_rank(3)]
    assert [(each.weights, each.state) for each in expected] == [each[:2] for each in real]
    for bounds, needs, holds in zip(
        estimate.lower_bounds(3, estimate.trainable), expected, real, strict=True
    ):
        assert sum(holds) <= bounds["host"] <= max(sum(holds), sum(holds[:2]) + needs.gathered) <= needs.total


def test_a_fully_sharded_worker_needs_the_root_and_two_blocks_however_deep_the_model():
    with torch.device("meta"):
        needs = estimate_of(Blocks(depth=400), "fully_sharded", "meta").most_loaded(WIDTH).device
    assert needs.gathered == 320 * WIDTH * 8 + 2 * MATRIX
    small = (400 * 3 + 6) * WIDTH * 8
    assert needs.weights == small + 400 * WIDTH * 8 + 2 * WIDTH * 8
    assert needs.gradients == needs.weights + 320 * WIDTH * 8 + MATRIX


def test_offloading_moves_all_but_two_pieces_of_the_state_to_the_host():
    with torch.device("meta"):
        kept, moved = (estimate_of(Blocks(depth=400), "main", "meta", offload=each) for each in (False, True))
    before, after = kept.most_loaded(1), moved.most_loaded(1)
    assert (before.host.total, after.host.state) == (0, before.device.state)
    assert after.device.state == 2 * 2 * (32 << 20)
    assert moved.lower_bounds(1, moved.trainable) == [
        {"device": before.device.total - before.device.state, "host": before.device.state}
    ]


def test_the_opening_lines_give_the_memory_and_name_an_optimizer_of_unknown_size(fit, capsys):
    class Custom(optim.AdamW):
        pass

    fit(Blocks, table(), steps=1, workers=2)
    assert (
        "memory for each worker: 9.3 MiB (weights 3.1 MiB, gradients 3.1 MiB, optimizer state 3.1 MiB). "
        "Activations come on top."
    ) in capsys.readouterr().out
    fit(partial(Mlp, Custom), table(), steps=1, optimize="main")
    assert "KiB). Activations and Custom's state (size unknown) come on top." in capsys.readouterr().out
