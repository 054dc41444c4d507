"""Where a run starts from in storage, and whether it may."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._checkpoint.resume import LIMITS, Facts, check_changes
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.errors import CheckpointError, DamagedError
from raytrainer._core.settings import Run
from raytrainer._core.storage import Location
from raytrainer._data.order import ORDER_VERSION
from raytrainer._driver.trainer_state import SavedTrainerState

log = logging.getLogger(__name__)


def open_checkpoint(folder: Location) -> Checkpoint:
    """A checkpoint that the user named, so there is no other to fall back on."""
    if not (folder / MANIFEST).exists():
        inside = RunStore(folder).names() if (folder / "checkpoints").exists() else []
        hint = (
            f"It is a run's folder; its newest checkpoint is {RunStore(folder).locate(inside[0])}."
            if inside
            else ("Pass Result.checkpoint, Result.best_checkpoint or a folder under a run's checkpoints/.")
        )
        raise CheckpointError(f"There is no checkpoint at {folder}. {hint}")
    with naming_the_remedy():
        return Checkpoint.open(folder)


@contextmanager
def naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except DamagedError as damage:
        raise CheckpointError(f"The checkpoint is damaged: {damage}. Use another one, or a copy.") from None


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    bookmark: SavedTrainerState
    own: bool
    """Whether it is in the run's own folder, rather than `Run.resume_from`."""


Fetch = Callable[[str], Location]
"""Puts a checkpoint that the user named where the workers reach it. It may restore the run's own."""


class ResumeSource:
    def __init__(self, store: RunStore, run: Run, fetch: Fetch) -> None:
        self._store, self._run, self._fetch = store, run, cache(fetch)
        self._told_of_own = False

    def start(self) -> Start | None:
        """The run's newest sound checkpoint, else `Run.resume_from`, else None for step 0."""
        if self._run.resume_from is None:
            return self._own()
        with suppress(CheckpointError):  # it comes again below, unless the fetch mends it
            if own := self._own():
                if not self._told_of_own:
                    log.warning("Run.resume_from is not used, since the run has checkpoints of its own.")
                self._told_of_own = True
                return own
        self._told_of_own = True  # any that it has later descend from this one
        with naming_the_remedy():
            given = self._fetch(self._run.resume_from)
            return self._own() or _start_at(open_checkpoint(given), own=False)

    def initial_weights(self) -> Checkpoint | None:
        given = self._run.initial_weights
        with naming_the_remedy():
            return open_checkpoint(self._fetch(given)) if given else None

    def check(self, start: Start, facts: Facts, *, only: tuple[str, ...] = ("",)) -> list[str]:
        """The accepted changes among the facts whose names begin as in `only`."""
        manifest = start.checkpoint.manifest
        before = {key: value for key, value in manifest["facts"].items() if key.startswith(only)}
        return check_changes(before, facts, self._run.allow_changes, manifest["name"])

    def _own(self) -> Start | None:
        while checkpoint := self._store.newest():
            try:
                return _start_at(checkpoint, own=True)
            except DamagedError as damage:
                self._store.pass_over(checkpoint.folder.name, damage)
        return None


def identify(start: Start | None, name: str, folder_token: str, facts: Facts) -> str:
    """What ties all attempts at one run to one MLflow run.

    A run that never saved may start over with other settings. Its curves are then another run's.
    """
    if start and (start.own or start.checkpoint.manifest["name"] == name):
        return start.checkpoint.manifest["identity"]
    settings = json.dumps({key: value for key, value in facts.items() if key not in LIMITS}, sort_keys=True)
    return hashlib.blake2b(f"{folder_token}{settings}".encode(), digest_size=12).hexdigest()


def _start_at(checkpoint: Checkpoint, *, own: bool) -> Start:
    if checkpoint.manifest["order_version"] > ORDER_VERSION:
        raise CheckpointError(
            f"{checkpoint.folder} follows a newer order of rows than this one. Upgrade raytrainer."
        )
    checkpoint.state()  # verifies the parts' sizes and headers; the workers verify what they read
    bookmark = SavedTrainerState(checkpoint.manifest["step"], checkpoint.driver_state(), checkpoint.history())
    return Start(checkpoint, bookmark, own)
