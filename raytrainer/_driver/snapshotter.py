"""Decides when the workers take a snapshot, and finds the newest one that is still whole."""

import time
from dataclasses import dataclass

from raytrainer._driver.checkpointer import NO_ROOM_FOR_COPIES
from raytrainer._driver.context import RunContext
from raytrainer._driver.pacing import SnapshotPacer
from raytrainer._driver.trainer_state import SavedTrainerState
from raytrainer._driver.worker_group import WorkerGroup
from raytrainer._worker.snapshots import HeldSnapshot, choose_backups, locate_parts
from raytrainer._worker.worker import Worker

# Besides its copy, a snapshot costs the time to stop the workers and restart their loaders.
_PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class _Snapshot:
    number: int
    parts: int
    trainer_state: SavedTrainerState


class Snapshotter:
    def __init__(self, context: RunContext, workers: WorkerGroup) -> None:
        self.pacer = SnapshotPacer()
        self._context, self._workers = context, workers
        self._snapshots: list[_Snapshot] = []
        """Newest first. There are two if a worker was lost while one replaced the other."""
        self._taken = 0
        self._fits = True

    @property
    def is_ahead_of_storage(self) -> bool:
        saved_step = self._context.checkpointer.saved_step or 0
        return any(snapshot.trainer_state.step > saved_step for snapshot in self._snapshots)

    def is_due(self) -> bool:
        """None is due during a save. If that save failed, a rollback to the snapshot would skip its checkpoint."""
        wanted = self._context.cluster.snapshots and self._fits and len(self._workers.ranks) > 1
        return wanted and not self._context.checkpointer.busy and self.pacer.is_due()

    def take(self) -> bool:
        """Returns False if the nodes lack the memory. This group then takes no more snapshots."""
        began, ranks = time.monotonic(), self._workers.ranks
        self._taken += 1
        self._snapshots.insert(0, _Snapshot(self._taken, len(ranks), self._context.state.save()))
        self._fits = all(self._workers.each(Worker.take_snapshot, self._taken, choose_backups(ranks)))
        if self._fits:
            del self._snapshots[1:]
            self.pacer.note_snapshot(time.monotonic() - began + _PAUSE_SECONDS)
        else:
            self._context.state.warn_once(NO_ROOM_FOR_COPIES)
            self.drop()
        return self._fits

    def roll_back(self) -> HeldSnapshot | None:
        """In a new group: restore the driver's state from a whole snapshot that is no older than the checkpoint."""
        self._fits = True
        for snapshot in self._snapshots:
            if snapshot.trainer_state.step < (self._context.checkpointer.saved_step or 0):
                break
            held = self._workers.each(Worker.snapshot_parts, snapshot.number)
            if holders := locate_parts(held, snapshot.parts):
                self._context.state.restore(snapshot.trainer_state)
                self._keep_only(snapshot)
                return HeldSnapshot(snapshot.number, holders)
        self.drop()
        return None

    def drop(self) -> None:
        self._keep_only(None)

    def _keep_only(self, snapshot: _Snapshot | None) -> None:
        kept = [snapshot] if snapshot else []
        if len(kept) < len(self._snapshots):
            self._snapshots = kept
            self._workers.each(Worker.keep_snapshot, snapshot.number if snapshot else None)
