"""Whatever befalls the workers, and whenever, the result is the uninterrupted run's."""

import math
import random
import signal
from functools import partial

import pytest
import torch

import raytrainer as rt
from raytrainer._comm.backends import serve_store
from raytrainer._comm.group import Group, Rendezvous
from raytrainer._core.errors import PeerLostError, WorkersLostError
from raytrainer._driver import pacing
from raytrainer._driver.checkpointer import Checkpointer
from raytrainer._worker.snapshots import RankInfo, choose_backups
from raytrainer._worker.worker import Worker
from support.plain import assert_same_run
from support.pool import Fault, PoolWorkerGroup
from support.processes import free_port
from support.tasks import Noisy, table


@pytest.fixture
def run(fit, eager_snapshots):
    return partial(fit, Noisy, table(), table(20, seed=1), epochs=4, shuffle=True, bitwise=True, log_every=2)


@pytest.fixture(scope="module")
def calm_runs():
    return []


@pytest.mark.parametrize("seed", range(30))
def test_a_random_schedule_of_faults_ends_in_the_calm_runs_bits(run, fit, pool, calm_runs, seed):
    chance, deaths_before = random.Random(seed), len(pool.exit_codes)
    kinds = ["kill", *chance.choices(["kill", "kill", "drain", "add"], k=5)]
    faults = [
        Fault(call, kind, tuple(chance.sample(range(4), chance.randint(1, 2))))
        for call, kind in zip(chance.sample(range(3, 30), 6), kinds, strict=True)
    ]
    stopper = partial(rt.EarlyStopping, "valid/loss", patience=2, min_delta=0.05)
    run = partial(run, validate_every=3)
    events = []
    result = run(
        workers=(chance.randint(1, 3), 4),
        optimize=chance.choice(["main", "sharded"]),
        snapshots=chance.random() < 0.8,
        max_restarts=9,
        faults=faults,
        callbacks=[stopper(), events.append],
    )
    assert fit.worker_group.calls >= max(fault.call for fault in faults)
    assert set(pool.exit_codes[deaths_before:]) == {-signal.SIGKILL}
    assert any("died" in recovery.cause for recovery in result.recoveries)
    if not calm_runs:
        calm_runs.append(run(callbacks=[stopper()]))
    assert_same_run(result, calm_runs[0], Noisy, tolerance=0)
    epochs = [type(event).__name__ for event in events if type(event).__name__.startswith("Epoch")]
    assert epochs == ["EpochStarted", "EpochEnded"] * (len(epochs) // 2)
    assert sum(isinstance(event, rt.events.Resized) for event in events) == len(result.recoveries)


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_a_lost_rank_0_is_made_up_for_from_memory(run, optimize):
    result = run(workers=(1, 3), optimize=optimize, checkpoint_every=100, faults=[Fault(9, "kill", (0,))])
    (recovery,) = result.recoveries
    assert (recovery.step, recovery.steps_replayed, recovery.workers_before, recovery.workers_after) == (
        3,
        0,
        3,
        2,
    )


def test_a_regrouping_is_followed_by_a_snapshot_since_parts_of_the_last_have_lost_their_second_copy(
    run, monkeypatch
):
    monkeypatch.setattr(pacing, "_MIN_SECONDS_APART", math.inf)
    faults = [Fault(5, "drain", (0,)), Fault(20, "kill", (0,))]
    drained, killed = run(workers=(1, 3), checkpoint_every=100, faults=faults).recoveries
    assert killed.step > drained.step


def test_a_run_whose_last_checkpoint_is_written_needs_its_workers_no_more(run, monkeypatch):
    def watch(worker_group):
        if worker_group.calls > calls_before_the_wait:
            raise WorkersLostError("a worker died")

    def save(checkpointer, worker_group, *args, **kwargs):
        nonlocal calls_before_the_wait
        calls_before_the_wait = worker_group.calls
        really_save(checkpointer, worker_group, *args, **kwargs)

    calls_before_the_wait, really_save = math.inf, Checkpointer.save
    monkeypatch.setattr(PoolWorkerGroup, "watch", watch)
    monkeypatch.setattr(Checkpointer, "save", save)
    result = run(workers=2, checkpoint_every=100, validate_every=100, max_restarts=0)
    assert (result.reason, result.recoveries) == ("completed", ())
    assert "step-00000020" in result.checkpoint


def test_without_snapshots_a_loss_goes_back_to_step_0_if_no_checkpoint_was_due(run):
    (recovery,) = run(workers=(1, 3), snapshots=False, faults=[Fault(6, "kill", (1,))]).recoveries
    assert (recovery.step, recovery.steps_replayed) == (0, 3)


@pytest.mark.parametrize("leaving", [(0,), (0, 1), (0, 1, 2)])
def test_workers_that_are_given_notice_cost_no_step(run, leaving):
    (recovery,) = run(workers=(1, 3), snapshots=False, faults=[Fault(5, "drain", leaving)]).recoveries
    assert (recovery.step, recovery.steps_replayed) == (3, 0)


def test_below_the_minimum_the_survivors_save_before_they_wait(run):
    events = []
    run(workers=3, checkpoint_every=100, faults=[Fault(9, "kill", (0,))], callbacks=[events.append])
    kinds = [(type(event).__name__, event.step) for event in events]
    assert kinds.index(("CheckpointSaved", 3)) < kinds.index(("Resized", 3))


def test_failures_without_progress_are_bounded(run):
    run = partial(run, validate_every=100, checkpoint_every=100)  # no background save shifts the calls
    with pytest.raises(rt.ClusterError, match="makes 3 in a row without progress"):
        run(workers=2, max_restarts=2, faults=[Fault(call, "kill", (0,)) for call in (9, 11, 13)])
    assert (
        len(run(workers=2, max_restarts=1, faults=[Fault(c, "kill", (0,)) for c in (9, 35, 60)]).recoveries)
        == 3
    )


def test_snapshots_are_spaced_to_cost_1_percent_of_the_time_whatever_one_odd_measurement_says():
    pacer = pacing.SnapshotPacer()

    def steps_after(cost, first_step=0.25):
        pacer.note_snapshot(cost)
        pacer.note_step(first_step)
        return next(count for count in range(1, 999) if pacer.is_due() or pacer.note_step(0.25))

    assert [steps_after(cost) for cost in (5, 5, 0.25, 600, 0.25, 0.001)] == [4, 4, 100, 100, 100, 4]
    assert steps_after(0.001, first_step=600) == 2


@pytest.mark.parametrize(("failures", "steps_apart"), [(0, 100), (1, 100), (3, 82), (1000, 50)])
def test_frequent_failures_bring_snapshots_closer_up_to_a_bound_on_their_cost(failures, steps_apart):
    """With one in 833 s, and 0.25 s a snapshot, the best interval is the root of 2 x 0.25 x 833: 20.4 s."""
    pacer = pacing.SnapshotPacer()
    for _ in range(10_000):
        pacer.note_step(0.25)
    for _ in range(failures):
        pacer.note_failure()
    for _ in range(3):
        pacer.note_snapshot(0.25)
    steps = next(count for count in range(999) if pacer.is_due() or pacer.note_step(0.25))
    assert steps == steps_apart


def test_a_second_copy_goes_to_another_node_and_never_to_a_worker_that_leaves():
    assert choose_backups([RankInfo("a"), RankInfo("a"), RankInfo("b"), RankInfo("b")]) == [2, 3, 0, 1]
    assert choose_backups([RankInfo("a"), RankInfo("a"), RankInfo("a")]) == [1, 2, 0]
    assert choose_backups([RankInfo("a")] * 8 + [RankInfo("b")]).count(8) == 2
    assert choose_backups([RankInfo("a"), RankInfo("b", leaving=True)]) == [None, 0]


def test_a_planned_resize_shows_callbacks_the_same_epochs(run):
    def epoch_events(**settings):
        events = []
        run(callbacks=[events.append], **settings)
        return [(type(event), event.step) for event in events if type(event).__name__.startswith("Epoch")]

    assert epoch_events(workers=(1, 3), faults=[Fault(5, "drain", (0,))]) == epoch_events()


def test_a_worker_that_is_told_to_leave_just_before_it_joins_waits_for_nobody():
    store, worker = serve_store("127.0.0.1"), Worker(Noisy, None, torch.device("cpu"), address="127.0.0.1")
    worker.leave(generation=1)
    with pytest.raises(PeerLostError, match="the group was closed"):
        worker.join(Rendezvous("127.0.0.1", store.port, 1, 0, 2), None, None, range(1, 3))


def test_a_rendezvous_that_was_called_off_is_not_waited_for():
    with pytest.raises(PeerLostError, match="refused"):
        Group(0, 2).connect(Rendezvous("127.0.0.1", free_port(), 1, 0, 2), "127.0.0.1")
