"""A worker's speed is that of its GPU, although the host runs ahead."""

from functools import partial

import torch

from raytrainer._core.compute_timer import ComputeTimer
from support.gpu import DEVICE, SIMULATED, counting_waits, needs_simulation, simulation
from support.plain import assert_same_run
from support.tasks import Mlp, table
from support.unequal import UnequalWorkers, timed


def run_kernels(seconds):
    """Keeps the GPU busy for about that long, and returns at once."""
    if SIMULATED:
        simulation.runtime.gpu.seconds_ahead += seconds
    else:
        torch.cuda._sleep(int(seconds * 1.5e9))


def test_kernels_count_unless_the_timer_is_paused_and_the_host_never_waits():
    timer, waits = ComputeTimer(DEVICE), []
    with counting_waits(waits):
        timer.start()
        run_kernels(0.1)
        with timer.paused():
            run_kernels(2)
        run_kernels(0.1)
        timer.stop()
        timer.end_step()
    torch.accelerator.synchronize()
    timer.end_step()
    assert (waits, timer.totals.micro_batches) == ([0], 1)
    assert 0.1 < timer.totals.seconds < 1.2


@needs_simulation
def test_a_micro_batch_is_read_only_once_the_gpu_has_finished_it(monkeypatch):
    timer = ComputeTimer(DEVICE)
    timer.start()
    timer.stop()
    with monkeypatch.context() as busy:
        busy.setattr(torch.Event, "query", lambda event: False)
        timer.end_step()
    assert timer.totals.micro_batches == 0
    timer.end_step()
    assert timer.totals.micro_batches == 1


@needs_simulation
def test_a_slow_gpu_gets_fewer_micro_batches_and_no_bit_changes(on_gpu, pool):
    task = timed(Mlp)
    run = partial(on_gpu, task, table(21 * 16), batch_size=21, epochs=1, bitwise=True)
    with UnequalWorkers(pool, spend=lambda seconds: run_kernels(10 * seconds)) as workers:
        workers.slow_down(1, 1, 3)
        result = run(workers=3)
        assert workers.take_counts() == [16 * 3, 13 * 2 + 3 * 3, 13 * 2 + 3 * 1]
    assert_same_run(result, run(), task, tolerance=0)
