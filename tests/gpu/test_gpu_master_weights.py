"""Master weights on a GPU: over NCCL, and beside offloaded optimizer state."""

from functools import partial

import pytest
import torch
from test_engine.test_master_weights import Averaged, Slope, Tied, saved_values
from test_engine.test_optimizer_state import ScheduleFree

from support.gpu import counting_waits
from support.masters import SETTINGS
from support.plain import assert_same_run, interrupted
from support.pool import Fault
from support.tasks import table

DATA = table(36)


@pytest.fixture
def run(on_gpu):
    torch.set_default_dtype(torch.float32)
    return partial(on_gpu, epochs=1, **SETTINGS)


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
def test_small_updates_add_up(run, optimize):
    result = run(Slope, DATA, optimize=optimize, workers=3, offload_optimizer=True)
    assert saved_values(result.checkpoint) == [[Slope.START - 3 * Slope.RATE]] * 2


@pytest.mark.parametrize(
    "task",
    [partial(Averaged, around=True), pytest.param(partial(Tied, ScheduleFree), marks=pytest.mark.slow)],
    ids=["writes", "schedule-free"],
)
def test_offloading_a_kill_and_a_change_of_mode_end_in_the_bits_of_one_process(run, task):
    run = partial(run, task, DATA, table(4, seed=1), bitwise=True)
    offloaded = partial(run, name="run", offload_optimizer=True)
    interrupted(offloaded, 1, workers=2)
    result = offloaded(optimize="fully_sharded", workers=(1, 2), faults=[Fault(4, "kill", (1,))])
    assert len(result.recoveries) == 1
    assert_same_run(result, run(), task, tolerance=0)


def test_the_masters_add_no_wait_for_the_gpu(run):
    counts = []
    for master_weights in (False, True):
        for steps in (2, 3):
            with counting_waits(counts):
                run(Slope, DATA, steps=steps, master_weights=master_weights)
    assert counts[3] - counts[2] == counts[1] - counts[0]
