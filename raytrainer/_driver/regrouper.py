"""Keeps a group of workers with the run's state in it, whoever comes and goes.

There is one way in: form a group, then load the newest state that still exists. A start, a resume, a
planned resize and a crash differ only in where that state is found.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from raytrainer import events
from raytrainer._checkpoint.resume import facts_of_validation
from raytrainer._core.early_stopping import watched_by
from raytrainer._core.errors import DamagedError, WorkersLostError
from raytrainer._core.result import Recovery
from raytrainer._data.feed import View
from raytrainer._driver.context import Session
from raytrainer._driver.pacing import FailureBudget, SnapshotPacer
from raytrainer._driver.resume_source import Start, identify, naming_the_remedy
from raytrainer._driver.trainer_state import SavedTrainerState
from raytrainer._driver.worker_group import WorkerGroup
from raytrainer._engine.description import plateau_modes
from raytrainer._worker.snapshots import HeldSnapshot, choose_keepers, locate_parts
from raytrainer._worker.worker import Worker

log = logging.getLogger(__name__)

# Besides its copy, a snapshot stops the workers and restarts their loaders.
_PAUSE_SECONDS = 0.02
_NEWCOMERS_PATIENCE_SECONDS = 30.0
_TAKEOVER_SECONDS = 20.0


@dataclass(frozen=True)
class _Snapshot:
    number: int
    parts: int
    bookmark: SavedTrainerState


@dataclass(frozen=True)
class _Disruption:
    cause: str
    since: float
    step: int
    workers: int


class Regrouper:
    def __init__(
        self, session: Session, worker_group: WorkerGroup, total_steps: int | None, head: View
    ) -> None:
        self.formed = False
        """Whether there is a group that holds the state which the books describe."""
        self.plateau_modes: set[str] = set()
        self._session, self._worker_group, self._total_steps, self._head = (
            session,
            worker_group,
            total_steps,
            head,
        )
        self._budget, self._pacer = FailureBudget(session.cluster.max_restarts), SnapshotPacer()
        self._snapshot: _Snapshot | None = None
        self._snapshots_taken = 0
        self._disruption: _Disruption | None = None
        self._workers = 0
        self._last_step_at = self._nothing_wanted_at = time.monotonic()

    def note_step(self, seconds: float) -> None:
        self._last_step_at = time.monotonic()
        self._pacer.note_step(seconds)

    def wants_pause(self) -> bool:
        """Whether `tend` has anything to do."""
        return self._snapshot_is_due() or self.reason_to_resize() is not None

    def reason_to_resize(self) -> str | None:
        """A resize waits for any save under way. So newcomers wait a while first, and training goes on."""
        cause = self._worker_group.wanted_change()
        if cause is None:
            self._nothing_wanted_at = time.monotonic()
        overdue = time.monotonic() - self._nothing_wanted_at > _NEWCOMERS_PATIENCE_SECONDS
        urgent = overdue or any(seat.leaving for seat in self._worker_group.ranks)
        return cause if urgent or not self._session.saver.busy else None

    def tend(self) -> None:
        """Between steps: resize if workers have come or must go, and else keep the snapshot fresh."""
        self._session.saver.poll()
        if cause := self.reason_to_resize():
            self._disrupt(cause, time.monotonic())
            self._hand_over()
            self.formed = False
        elif self._snapshot_is_due():
            self._take_snapshot()

    def lost(self, loss: WorkersLostError) -> None:
        session = self._session
        if self.formed:  # a further loss while regrouping undoes no further step
            self._pacer.note_failure()
        self.formed = False
        log.warning("Lost the group at step %d: %s.", session.books.progress.step, loss)
        session.saver.salvage(patience=0)
        self._budget.spend(session.books.progress.step, str(loss), self._worker_group.post_mortem)
        self._disrupt(str(loss), self._last_step_at)

    def roll_back(self) -> None:
        """The workers' state is spoiled, though none was lost. Any save under way is from before that."""
        self.formed = False
        self._session.saver.salvage(patience=self._session.cluster.hang_timeout)

    def regroup(self, idle: Callable[[], None]) -> None:
        """Afterwards the group is formed, unless it had too few workers and must try again."""
        session, worker_group = self._session, self._worker_group
        # Even one survivor is worth a group, if it can bring a snapshot to safety.
        rescuing = self._snapshot is not None and self._snapshot.bookmark.step > (
            session.saver.saved_step or 0
        )
        worker_group.await_workers(
            1 if rescuing else worker_group.least, idle if session.identity else self._taking_over(idle)
        )
        self._form()
        held = self._return_to_snapshot()
        if len(worker_group.ranks) < worker_group.least:
            if held:  # so few may lack the memory to load it
                self._save_now(held)
            self._keep(None)
            return
        if held:
            worker_group.each(Worker.load_snapshot, held)
        while not held and not self._load_from_storage():
            self._form()
        self.formed, workers_before, self._workers = True, self._workers, len(worker_group.ranks)
        if not session.cluster.snapshots:
            self._keep(None)
        if self._disruption and workers_before:
            self._pacer.hurry()  # some part of the state now has only one copy
            self._report(self._disruption)
        self._disruption = None

    def _taking_over(self, idle: Callable[[], None]) -> Callable[[], None]:
        """Where workers are slow to come, an older driver of this run may hold them. A claim stops it."""
        session, due = self._session, time.monotonic() + _TAKEOVER_SECONDS
        if start := session.origin.start():
            session.origin.check(start, session.facts, only=("plan.", "params.", "data."))

        def idle_then_claim() -> None:
            nonlocal due
            idle()
            if time.monotonic() > due:
                due = math.inf
                if session.store.was_claimed():
                    session.store.claim()

        return idle_then_claim

    def _form(self) -> None:
        session = self._session
        description = self._worker_group.form(self._total_steps, self._head)
        self.plateau_modes = plateau_modes(description)
        if not session.identity:
            stoppers = watched_by(session.books.callbacks.by_name.values())
            session.facts |= (
                facts_of_validation(session.run, bool(self.plateau_modes or stoppers)) | description
            )

    def _return_to_snapshot(self) -> HeldSnapshot | None:
        """Wind the driver's state back to the last snapshot, if that is whole and no older than the checkpoint."""
        snapshot, session = self._snapshot, self._session
        if snapshot is None or snapshot.bookmark.step < (session.saver.saved_step or 0):
            return None
        holders = locate_parts(
            self._worker_group.each(Worker.snapshot_parts, snapshot.number), snapshot.parts
        )
        if holders is None:
            return None
        session.books.return_to(snapshot.bookmark)
        return HeldSnapshot(snapshot.number, holders)

    def _load_from_storage(self) -> bool:
        """False if it must be tried again, from another checkpoint."""
        session = self._session
        self._keep(None)
        listed, start = session.store.committed_names(), session.origin.start()
        try:
            self._load(start)
        except DamagedError as damage:
            if start is None or not start.own:
                with naming_the_remedy():
                    raise
            session.store.pass_over(start.checkpoint.folder.name, damage)
            return False
        if not session.identity:
            # Only now, so that a refused command doesn't stop the driver that is running.
            token = session.store.claim()
            if session.store.committed_names() != listed:  # that driver has saved again meanwhile
                return False
            session.identity = identify(start, session.name, token, session.facts)
            session.store.remove_leftovers()
        return True

    def _load(self, start: Start | None) -> None:
        session = self._session
        if start is None:
            exact = "model" not in session.run.allow_changes
            warnings = self._worker_group.each(Worker.start_afresh, session.origin.initial_weights(), exact)[
                0
            ]
            for trap in () if session.identity else warnings:
                log.warning("%s", trap)
            session.return_to(None)
            return
        self._worker_group.each(Worker.load_checkpoint, start.checkpoint, session.changes_since(start))

    def _hand_over(self) -> None:
        session, worker_group = self._session, self._worker_group
        session.saver.settle(worker_group.watch)
        if all(seat.leaving for seat in worker_group.ranks):
            self._save_now()
        else:
            self._take_snapshot()

    def _save_now(self, snapshot: HeldSnapshot | None = None) -> None:
        session = self._session
        if session.books.progress.step != session.saver.saved_step:
            session.saver.save(self._worker_group, session.record(), snapshot=snapshot)
            session.saver.settle(self._worker_group.watch)

    def _snapshot_is_due(self) -> bool:
        # Never past a save that may yet fail: a rollback would then skip that checkpoint.
        useful = (
            self._session.cluster.snapshots
            and len(self._worker_group.ranks) > 1
            and not self._session.saver.busy
        )
        return useful and self._pacer.is_due()

    def _take_snapshot(self) -> None:
        began, ranks = time.monotonic(), self._worker_group.ranks
        self._snapshots_taken += 1
        self._worker_group.each(Worker.take_snapshot, self._snapshots_taken, choose_keepers(ranks))
        self._keep(_Snapshot(self._snapshots_taken, len(ranks), self._session.books.mark()))
        self._pacer.charge(time.monotonic() - began + _PAUSE_SECONDS)

    def _keep(self, snapshot: _Snapshot | None) -> None:
        """The old snapshot goes only once every worker has its parts of the new one."""
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._worker_group.each(Worker.keep_snapshot, snapshot.number if snapshot else None)

    def _disrupt(self, cause: str, since: float) -> None:
        earlier = self._disruption
        if earlier is None:
            self._disruption = _Disruption(cause, since, self._session.books.progress.step, self._workers)
        else:
            self._disruption = replace(earlier, cause=f"{earlier.cause}; then {cause}")

    def _report(self, disruption: _Disruption) -> None:
        session, step = self._session, self._session.books.progress.step
        replayed = max(0, disruption.step - step)
        recovery = Recovery(
            step=step,
            cause=disruption.cause,
            workers_before=disruption.workers,
            workers_after=self._workers,
            steps_replayed=replayed,
            seconds_lost=time.monotonic() - disruption.since + replayed * self._pacer.usual_step_seconds,
        )
        self._last_step_at = time.monotonic()
        session.recoveries += (recovery,)
        for reporter in session.reporters:
            reporter.regrouped(session.recoveries)
        session.books.emit(
            events.Resized(
                step=step,
                cause=recovery.cause,
                workers_before=recovery.workers_before,
                workers_after=self._workers,
            )
        )
