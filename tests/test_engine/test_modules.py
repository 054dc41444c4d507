"""Tasks that compile, wrap, place or freeze their own parts."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import raytrainer as rt
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop, weights
from support.tasks import Mlp, Noisy, adamw, table

MODES = ["main", "sharded"]


class Compiled(Mlp):
    def __init__(self, in_place=False):
        super().__init__(adamw)
        if in_place:
            self.net.compile(backend="aot_eager")
        else:
            self.net = torch.compile(self.net, backend="aot_eager")


class Wrapped(Noisy):
    def __init__(self):
        super().__init__()
        self.net[0] = checkpoint_wrapper(self.net[0])
        self.net[1] = torch.compile(self.net[1], backend="aot_eager")


@pytest.mark.parametrize(("optimize", "in_place"), [("main", True), ("sharded", False)])
def test_a_compiled_model_matches_a_plain_loop_also_while_it_is_profiled(fit, optimize, in_place):
    result = fit(partial(Compiled, in_place), table(), workers=2, optimize=optimize, profile=True)
    assert_matches_plain(result, partial(Mlp, adamw), plain_loop(partial(Mlp, adamw), table()))


@pytest.mark.parametrize(("first", "then"), [(Wrapped, Noisy), (Noisy, Wrapped)])
def test_wrappers_may_come_and_go_between_resumes(fit, first, then):
    interrupted(fit, 3, first, table(), workers=2, name="run")
    resumed = fit(then, table(), workers=1, name="run")
    assert_same_run(resumed, fit(Noisy, table()), Noisy)
    assert rt.load(Wrapped, resumed.checkpoint).net[1].num_batches_tracked == 10


def test_compiling_the_whole_task_is_explained(fit):
    with pytest.raises(rt.TaskError, match="Compile the task's models, not the task"):
        fit(lambda: torch.compile(Mlp()), table())


@pytest.mark.parametrize("optimize", MODES)
def test_a_part_that_is_kept_in_eval_mode_learns_no_statistics(fit, optimize):
    class FrozenNorm(Mlp):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(16))
            self.train()

        def train(self, mode=True):
            super().train(mode)
            self.net[1].eval()
            return self

    run = partial(fit, FrozenNorm, table(), table(20), optimize=optimize, name="run")
    interrupted(run, 7, workers=3)
    result = run(workers=2)
    assert_matches_plain(result, FrozenNorm, plain_loop(FrozenNorm, table()))
    assert weights(FrozenNorm, result.checkpoint)["net.1.num_batches_tracked"] == 0


def test_a_task_that_places_itself_is_not_moved(fit):
    class Placing(Mlp):
        def place(self, device):
            self.placed_on = device

        def to(self, *_):
            raise AssertionError("the trainer moved the task")

        def compute_loss(self, batch):
            assert self.placed_on == batch["x"].device
            return super().compute_loss(batch)

    assert_matches_plain(fit(Placing, table(), workers=2), Mlp, plain_loop(Mlp, table()))
