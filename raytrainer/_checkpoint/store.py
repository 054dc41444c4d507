"""The checkpoints in one run's folder: finding the newest, naming the next, and deleting old ones."""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from raytrainer._checkpoint.attempts import Attempts
from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._checkpoint.names import attempt_of, checkpoint_name, newest_first
from raytrainer._checkpoint.probe import StorageProbe
from raytrainer._core.errors import CheckpointError, DamagedError
from raytrainer._core.storage import Location

log = logging.getLogger(__name__)


class RunStore:
    def __init__(self, folder: Location) -> None:
        self.folder, self.attempts = folder, Attempts(folder)
        self.probe = StorageProbe(folder, self.attempts.own.token)
        self._checkpoints, self._committed = folder / "checkpoints", folder / "committed"
        self._saves = 0
        self._passed_over: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._held: dict[str, bool] = {}
        """For each checkpoint that is being read: whether its deletion is due."""
        self._holding = threading.Lock()

    def names(self) -> list[str]:
        """All checkpoint folders, whole or not, newest first."""
        return newest_first(self._checkpoints.children())

    def committed_names(self) -> list[str]:
        return [name for name in self.names() if (self.locate(name) / MANIFEST).exists()]

    def locate(self, name: str) -> Location:
        return self._checkpoints / name

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint not known to be damaged, or None if the run has never committed one."""
        for name in self.usable_names():
            try:
                return Checkpoint.open(self.locate(name))
            except DamagedError as damage:  # It is tried again later, since another driver may yet commit it.
                self._warn(name, damage)
        if self._committed.exists():
            reasons = "".join(f"\n  {reason}" for reason in self._reasons.values())
            raise CheckpointError(
                f"The run in {self.folder} has saved checkpoints, but none is left whole. Restore one from a "
                f"copy, or start afresh under another Run.name.{reasons}"
            )
        return None

    def restore(self, copies: Mapping[str, Checkpoint], newest: str) -> None:
        """Copy the run's checkpoints back in. Manifests go last, so an interrupted restore commits none.

        `newest` is the last checkpoint that the run is known to have made. The next attempt must be higher than its.
        """
        if (attempt := attempt_of(newest)) not in self.attempts.registered():
            self.attempts.register(attempt)
        for name, copy in copies.items():
            for file in copy.file_names()[:-1]:
                (self.locate(name) / file).write(copy.folder / file)
        for name in newest_first(copies):
            (self.locate(name) / MANIFEST).write(copies[name].folder / MANIFEST)
        self._committed.write(b"")
        self._passed_over -= copies.keys()

    def usable_names(self) -> list[str]:
        return [name for name in self.names() if name not in self._passed_over]

    def pass_over(self, name: str, damage: DamagedError) -> None:
        self._passed_over.add(name)
        self._warn(name, damage)

    def _warn(self, name: str, damage: DamagedError) -> None:
        if name in self._reasons:
            return
        self._reasons[name] = str(damage)
        unfinished = not (self.locate(name) / MANIFEST).exists()
        log.warning(
            "Passing over the checkpoint %s: %s.", name, "its save never finished" if unfinished else damage
        )

    def next_name(self, step: int) -> str:
        """A name is never used twice, so a worker that wakes up late overwrites nothing."""
        self._saves += 1
        return checkpoint_name(step, self.attempts.own, self._saves)

    def after_commit(self, keep: Collection[str]) -> None:
        """Record that the run has a checkpoint, and delete the checkpoints that are no longer kept."""
        if not self._committed.exists():
            self._committed.write(b"")
        self.attempts.check_claim()
        unkept = set(filter(self._may_delete, self.names())) - set(keep)
        with self._holding:
            self._held |= dict.fromkeys(unkept & self._held.keys(), True)
            unkept -= self._held.keys()
        for name in unkept:
            self._delete(name)

    def remove_leftovers(self) -> None:
        """Free the room that earlier drivers' unfinished saves and probes take, before this one needs it."""
        with suppress(CheckpointError):
            for name in set(filter(self._may_delete, self.names())) - set(self.committed_names()):
                self._delete(name)
            own, present = self.attempts.own, self.folder.children()
            for token in {each.token for each in self.attempts.registered() if each < own} - {own.token}:
                if (probe := StorageProbe(self.folder, token).folder).name in present:
                    probe.remove()

    def discard(self, name: str) -> None:
        """Remove what a failed save has left, unless it got as far as its commit."""
        with suppress(CheckpointError):  # If the storage doesn't answer, the checkpoint may be whole.
            try:
                Checkpoint.open(self.locate(name))
            except DamagedError:
                self._delete(name)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Put off this checkpoint's deletion. Otherwise an upload that is slower than the saves would never finish."""
        with self._holding:
            self._held[name] = False
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._holding:
            due, self._held = [name for name, is_due in self._held.items() if is_due], {}
        for name in due:
            self._delete(name)

    def _may_delete(self, name: str) -> bool:
        """A driver may be paused after any check of its claim, so it never touches a later attempt's files."""
        return attempt_of(name) <= self.attempts.own

    def _delete(self, name: str) -> None:
        folder = self.locate(name)
        try:
            (folder / MANIFEST).remove()  # It goes first, so that half a folder is never taken as whole.
            folder.remove()
        except CheckpointError as error:
            log.warning("Could not delete the old checkpoint %s: %s", name, error)
