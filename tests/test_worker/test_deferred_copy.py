"""A save whose copy of the optimizer state is held up still holds exactly its step's state."""

import pytest

import raytrainer as rt
from raytrainer._core.tensorfile import TensorFile
from raytrainer._driver.checkpointer import Checkpointer
from raytrainer._driver.worker_group import PartWrites
from raytrainer._engine.deferred_copy import resting_state
from raytrainer._worker.worker import Worker
from support.held_copies import SAVED_STEPS, fit_and_check, hold_copies
from support.plain import signal_at
from support.pool import Fault, PoolWorkerGroup
from support.tasks import Wide, table

MOMENTS = 8


@pytest.fixture
def held_in_workers(pool, monkeypatch):
    """Returns a dict to fill: the rank to kill in the step that follows the first save of a given step."""
    kills = {}

    def begin_save(group, folder, snapshot, defer):
        had_room = all(group.each(Worker.begin_save, folder, snapshot, defer))
        if (rank := kills.pop(int(folder.name.split("-")[1]), None)) is not None:
            group.kill_at_next_call(rank)

        def poll():
            written = group.inspect(lambda worker: worker.written.done() and worker.written.result())
            return None if False in written else [part for parts in written for part in parts]

        return PartWrites(poll, had_room)

    monkeypatch.setattr(PoolWorkerGroup, "begin_save", begin_save)
    pool.ask(dict.fromkeys(range(3), lambda _: hold_copies()))
    yield kills
    for number in range(3):
        pool.replace(number)


@pytest.mark.parametrize(
    ("through", "deferred"), [(None, MOMENTS), ("tensors", MOMENTS), ("views", MOMENTS // 2)]
)
def test_the_update_and_the_tasks_own_writes_wait_for_the_copy(fit, monkeypatch, through, deferred):
    counts = hold_copies(monkeypatch.setattr)
    assert fit_and_check(fit, through)[1] == SAVED_STEPS
    assert counts == [deferred] * 3


def test_state_that_was_loaded_is_deferred_too(fit, monkeypatch):
    with pytest.raises(rt.Interrupted):
        fit_and_check(fit, name="run", callbacks=[signal_at(3)])
    counts = hold_copies(monkeypatch.setattr)
    assert fit_and_check(fit, name="run")[1] == [4, 6, 7]
    assert counts == [MOMENTS] * 2


@pytest.mark.parametrize("optimize", ["main", "sharded", "fully_sharded"])
def test_a_worker_that_is_lost_during_the_copy_costs_no_checkpoint(fit, held_in_workers, optimize):
    held_in_workers[4] = 1
    result, saved = fit_and_check(fit, workers=(1, 3), optimize=optimize)
    assert saved == SAVED_STEPS
    assert [each.workers_after for each in result.recoveries] == [2]


def test_state_from_a_snapshot_can_be_deferred(fit, eager_snapshots):
    def resting_bytes(worker):
        return sum(
            each.nbytes for each in resting_state(worker.engine.task, worker.engine.optimizers.values())
        )

    result = fit(Wide, table(), steps=4, workers=(1, 3), optimize="sharded", faults=[Fault(5, "drain", (0,))])
    assert [each.workers_after for each in result.recoveries] == [2]
    assert sum(fit.worker_group.inspect(resting_bytes)) >= Wide.MOMENTS


def test_the_copy_begins_by_itself_if_no_step_follows(fit, monkeypatch):
    save = Checkpointer.save

    def save_and_wait(checkpointer, worker_group, **options):
        save(checkpointer, worker_group, **options)
        checkpointer.wait(worker_group.watch)

    monkeypatch.setattr(Checkpointer, "save", save_and_wait)
    assert fit_and_check(fit)[1] == SAVED_STEPS


def test_a_copy_that_fails_is_never_committed(fit, monkeypatch):
    copy_into, calls = TensorFile.copy_into, []

    def failing(file, content, *chosen):
        calls.extend(chosen)
        if chosen and len(calls) == 4:  # This is the second save's deferred copy.
            raise RuntimeError("the copy broke")
        copy_into(file, content, *chosen)

    monkeypatch.setattr(TensorFile, "copy_into", failing)
    with pytest.raises(rt.TaskError, match=r"(?s)copying its optimizer state.*the copy broke"):
        fit_and_check(fit, name="run")
    assert [each.name[:13] for each in (fit.storage / "run" / "checkpoints").iterdir()] == ["step-00000002"]
