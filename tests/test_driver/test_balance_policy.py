"""The decisions behind `Cluster.balance`, on seeded synthetic timings."""

from itertools import product

import numpy as np
import pytest
import torch

import raytrainer as rt
from raytrainer._core.compute_timer import ComputeTimer, ComputeTotals
from raytrainer._data.steps import split_evenly, split_in_proportion
from raytrainer._driver.shares import StepWork
from raytrainer._driver.speeds import SpeedEstimate

STEPS_A_READING = 3


class Simulation:
    """Workers whose micro-batches take 0.1 s times their slowdown, times a log-normal cost of the rows."""

    def __init__(self, workers=3, count=21, spread=0.05, overhead=0.0, seed=0):
        self.shares, self.changes = None, 0
        self._workers, self._work, self._spread, self._overhead = workers, StepWork(count), spread, overhead
        self._random, self._totals = np.random.default_rng(seed), np.zeros((workers, 4))
        self.speeds = SpeedEstimate([ComputeTotals()] * workers)

    def run(self, readings, slowdowns=1):
        for _ in range(readings):
            counts = np.array(self.shares or [len(s) for s in split_evenly(self._work.count, self._workers)])
            costs = self._random.lognormal(0, self._spread, (STEPS_A_READING, counts.max(), self._workers))
            costs[:, 0] += self._overhead
            seconds = 0.1 * costs * slowdowns * (np.arange(counts.max())[:, None] < counts)
            sums = [np.ones_like(counts) * STEPS_A_READING, counts * STEPS_A_READING]
            self._totals += np.transpose([*sums, seconds.sum((0, 1)), (seconds**2).sum((0, 1))])
            if self.speeds.update(self._totals):
                self.shares, self.changes = self._work.shares(self.speeds.seconds, 0.03), self.changes + 1
        return self.shares


@pytest.mark.parametrize(
    ("slowdowns", "shares"),
    [([1, 1, 3], (9, 9, 3)), ([3, 1, 3], (4, 13, 4)), ([2, 1], (7, 14)), ([1, 100, 1], (10, 1, 10))],
)
def test_shares_follow_a_lasting_difference_and_go_back_after_it(slowdowns, shares):
    run = Simulation(len(slowdowns))
    assert run.run(70) is None
    assert run.run(4, slowdowns) == shares
    assert run.run(70, slowdowns) == shares
    assert run.run(4) is None
    assert run.changes == 2


def test_a_recovered_worker_gets_its_share_back_although_a_fixed_cost_makes_it_look_slow():
    run = Simulation(overhead=1.0)
    assert run.run(20, [1, 1, 20]) == (10, 10, 1)
    assert run.run(40) is None


@pytest.mark.parametrize(
    ("workers", "count", "spread"), [*product([2, 3], [3, 21], [0.3, 1.5]), (1000, 2000, 1)]
)
def test_rows_of_uneven_cost_change_nothing(workers, count, spread):
    run = Simulation(workers, count, spread)
    run.run(100 if workers > 3 else 300)
    assert run.changes == 0


def test_a_pause_or_a_slow_phase_of_all_workers_changes_nothing():
    run = Simulation()
    for readings, slowdowns in [(2, [300, 1, 90]), (70, 1), (3, [1, 50, 1]), (70, 1), (70, 5), (70, 1)]:
        run.run(readings, slowdowns)
    assert run.changes == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_worker_is_found_among_rows_of_uneven_cost(seed):
    run = Simulation(spread=0.8, seed=seed)
    assert run.run(70, [1, 3, 1])[1] in (2, 3, 4)
    assert run.run(130) is None


def test_a_worker_without_micro_batches_hides_no_other():
    run = Simulation(workers=4, count=3)
    run.run(4, [1, 3, 1, 1])
    assert StepWork(3).slowdowns(run.speeds.seconds, 0.01) == {1: pytest.approx(3, rel=0.1)}


def test_no_other_shares_end_a_step_sooner():
    for seconds in np.random.default_rng(0).uniform(1, 5, (20, 3)):
        possible = [each for each in product(range(1, 12), repeat=3) if sum(each) == 11]
        assert max(seconds * StepWork(11).shares(seconds, -1)) == pytest.approx(
            (seconds * possible).max(1).min()
        )


def test_the_last_worker_keeps_a_whole_micro_batch_beside_a_short_one():
    work = StepWork.of(rt.Plan(batch_size=100, micro_batch_size=8, steps=1), None)
    assert work.shares([1, 1, 100], 0) == (6, 5, 2)


def test_only_a_worker_whose_slowness_delays_the_step_holds_the_others_up():
    assert StepWork(4).slowdowns([1, 1, 1], 0) == {}  # rank 0 merely has one more
    assert StepWork(4).slowdowns([1, 1, 1.9], 0) == {}
    assert StepWork(4).slowdowns([1, 1, 3], 0) == {2: 3}
    assert StepWork(4).slowdowns([1, 1, 3], 1.5) == {}
    assert StepWork(6).slowdowns([2, 1, 3], 0) == {0: 2, 2: 3}


def test_a_step_of_any_length_is_covered_once_and_in_proportion():
    for count in range(1, 13):
        split = split_in_proportion(count, (5, 1, 6))
        assert [index for share in split for index in share] == list(range(count))
        assert np.abs(np.array([*map(len, split)]) - np.array([5, 1, 6]) * count / 12).max() < 1


def test_a_short_micro_batch_and_one_of_a_failed_step_are_not_timed():
    timer = ComputeTimer(torch.device("cpu"))
    timer.start()
    timer.stop()
    timer.abandon()
    for is_short in (False, False, True):
        timer.start(is_short=is_short)
        timer.stop()
    timer.end_step()
    assert (timer.totals.steps, timer.totals.micro_batches) == (1, 2)
