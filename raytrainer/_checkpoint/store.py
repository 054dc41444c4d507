"""One run's folder.

pyarrow has no conditional write. So each driver registers an attempt and writes only under names of
its own, readers take the highest attempt, and a driver stops when it sees a higher one.
"""

import logging
import re
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._core.errors import CheckpointError, DamagedError, UnsharedStorageError
from raytrainer._core.storage import Location

log = logging.getLogger(__name__)

_PROBE = ".probe-"
_ATTEMPT = re.compile(r"(\d+)\.([0-9a-f]{8})")
_CHECKPOINT = re.compile(rf"step-\d+-{_ATTEMPT.pattern}-(\d+)")


class SupersededError(CheckpointError):
    """A newer driver has taken the run over."""


class _Attempt(NamedTuple):
    generation: int
    token: str

    def __str__(self) -> str:
        return f"{self.generation}.{self.token}"


def _attempt_of(match: re.Match[str] | None) -> _Attempt:
    assert match
    return _Attempt(int(match[1]), match[2])


def check_shared(probe: Location, node: str) -> None:
    """On a worker: prove that it sees the driver's storage, and can write to it."""
    folder = probe.uri.partition(_PROBE)[0]
    try:
        if not (probe / "driver").exists():
            raise UnsharedStorageError(
                f"The node {node} can't see the driver's files in {folder}. Set Run.storage "
                "to a folder that is mounted on every node, or to a URI such as s3://bucket/runs."
            )
        (probe / uuid.uuid4().hex).write(b"")
    except CheckpointError as error:
        raise UnsharedStorageError(
            f"The node {node} can't use {folder}, although the driver can. Give every node the driver's "
            f"credentials, permissions and route to it.\n{error}"
        ) from None


def newest_first(names: Iterable[str]) -> list[str]:
    """Those that are checkpoints' names."""
    found = filter(None, map(_CHECKPOINT.fullmatch, names))
    return [match[0] for match in sorted(found, key=lambda m: (_attempt_of(m), int(m[3])), reverse=True)]


def step_of(name: str) -> int:
    return int(name.split("-")[1])


class RunStore:
    def __init__(self, folder: Location) -> None:
        self._token = uuid.uuid4().hex[:8]
        self.folder, self.probe = folder, folder / f"{_PROBE}{self._token}"
        self._checkpoints, self._attempts = folder / "checkpoints", folder / "attempts"
        self._committed = folder / "committed"
        self._attempt = _Attempt(0, "")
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
            except DamagedError as damage:  # not for good: another driver may be about to commit it
                self._warn(name, damage)
        if self._committed.exists():
            reasons = "".join(f"\n  {reason}" for reason in self._reasons.values())
            raise CheckpointError(
                f"The run in {self.folder} has saved checkpoints, but none is left whole. Restore one from a "
                f"copy, or start afresh under another Run.name.{reasons}"
            )
        return None

    def restore(self, copies: Mapping[str, Checkpoint], newest: str) -> None:
        """Take the run's checkpoints back. Manifests go last, so that a cut restore resumes from none of them.

        `newest` names the last checkpoint that the run is known to have made, whose attempt the next must exceed.
        """
        if (attempt := _attempt_of(_CHECKPOINT.fullmatch(newest))) not in self._all_attempts():
            (self._attempts / str(attempt)).write(b"")
        for name, copy in copies.items():
            for file in copy.file_names()[:-1]:
                (self.locate(name) / file).write(copy.folder / file)
        for name in newest_first(copies):
            (self.locate(name) / MANIFEST).write(copies[name].folder / MANIFEST)
        self._committed.write(b"")
        self._passed_over -= copies.keys()

    def stage(self, checkpoint: Checkpoint) -> Location:
        """A copy of another run's checkpoint, which lasts as long as `probing`."""
        copy = self.probe / "start"
        for file in checkpoint.file_names():
            (copy / file).write(checkpoint.folder / file)
        return copy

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

    def claim(self) -> str:
        """Become the run's driver. Returns a token that is the same for every attempt in this folder."""
        earlier = self._all_attempts() + [_attempt_of(_CHECKPOINT.fullmatch(name)) for name in self.names()]
        self._attempt = _Attempt(max(earlier).generation + 1 if earlier else 1, self._token)
        (self._attempts / str(self._attempt)).write(b"")
        return min([*earlier, self._attempt]).token

    def attempt_file(self) -> Location | None:
        """This driver's, or where it has made no claim, the newest one's. Its content is free for a status."""
        attempt = self._attempt if self._attempt.generation else max(self._all_attempts(), default=None)
        return attempt and self._attempts / str(attempt)

    def was_claimed(self) -> bool:
        return bool(self._all_attempts())

    def check_claim(self) -> None:
        if self._attempt.generation and any(attempt > self._attempt for attempt in self._all_attempts()):
            raise SupersededError(
                f"A newer driver has taken over the run in {self.folder}, so this one stops. "
                "To train two runs side by side, give each its own Run.name."
            )

    def next_name(self, step: int) -> str:
        """Never the same twice, so a worker that comes back late overwrites nothing."""
        self._saves += 1
        return f"step-{step:08d}-{self._attempt}-{self._saves}"

    def settle(self, keep: Collection[str]) -> None:
        """After a commit: note that there is one, and delete the checkpoints that are no longer kept."""
        if not self._committed.exists():
            self._committed.write(b"")
        self.check_claim()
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
            ended = {f"{_PROBE}{each.token}" for each in self._all_attempts() if each < self._attempt}
            for name in ended.intersection(self.folder.children()) - {self.probe.name}:
                (self.folder / name).remove()

    def discard(self, name: str) -> None:
        """Remove what a failed save has left, unless it got as far as its commit."""
        with suppress(CheckpointError):  # storage that can't say may well hold a whole checkpoint
            try:
                Checkpoint.open(self.locate(name))
            except DamagedError:
                self._delete(name)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Put off this checkpoint's deletion, or an upload that is slower than the saves would never end."""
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
        return _attempt_of(_CHECKPOINT.fullmatch(name)) <= self._attempt

    def _delete(self, name: str) -> None:
        folder = self.locate(name)
        try:
            (folder / MANIFEST).remove()  # first, so that half a folder is never taken as whole
            folder.remove()
        except CheckpointError as error:
            log.warning("Could not delete the old checkpoint %s: %s", name, error)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Prove that the storage takes writes, with a file that only those who share it can see."""
        (self.probe / "driver").write(b"")
        try:
            yield
        finally:
            with suppress(CheckpointError):
                self.probe.remove()
                if not self.folder.children():  # the run was refused before it began
                    self.folder.remove()

    def _all_attempts(self) -> list[_Attempt]:
        return [_attempt_of(match) for match in map(_ATTEMPT.fullmatch, self._attempts.children()) if match]
