"""Finds the checkpoint that a run starts from."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.errors import CheckpointError, DamagedError
from raytrainer._core.settings import Run
from raytrainer._core.storage import Location
from raytrainer._driver.trainer_state import SavedTrainerState

log = logging.getLogger(__name__)


def open_checkpoint(folder: Location) -> Checkpoint:
    """Open a checkpoint that the user named. There is no other to fall back on, so damage is an error."""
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
    trainer_state: SavedTrainerState
    own: bool
    """Whether it is in the run's own folder, rather than `Run.resume_from`."""


Fetch = Callable[[str], Location]
"""Puts a checkpoint that the user named where the workers reach it. It may restore the run's own."""


class ResumeSource:
    def __init__(self, store: RunStore, run: Run, fetch: Fetch) -> None:
        self._store, self._run, self._fetch = store, run, cache(fetch)
        self._warned_unused = False

    def start(self) -> Start | None:
        """The run's newest sound checkpoint, else `Run.resume_from`, else None for step 0."""
        if self._run.resume_from is None:
            return self._own()
        with suppress(CheckpointError):  # It is raised again below, unless the fetch mends it.
            if own := self._own():
                if not self._warned_unused:
                    log.warning("Run.resume_from is not used, since the run has checkpoints of its own.")
                self._warned_unused = True
                return own
        self._warned_unused = True  # The run's later checkpoints descend from this one.
        with naming_the_remedy():
            given = self._fetch(self._run.resume_from)
            return self._own() or _start_at(open_checkpoint(given), own=False)

    def initial_weights(self) -> Checkpoint | None:
        given = self._run.initial_weights
        with naming_the_remedy():
            return open_checkpoint(self._fetch(given)) if given else None

    def _own(self) -> Start | None:
        while checkpoint := self._store.newest():
            try:
                return _start_at(checkpoint, own=True)
            except DamagedError as damage:
                self._store.pass_over(checkpoint.folder.name, damage)
        return None


def _start_at(checkpoint: Checkpoint, *, own: bool) -> Start:
    checkpoint.state()  # This verifies sizes and headers. The workers verify what they read.
    trainer_state = SavedTrainerState(
        checkpoint.manifest["step"], checkpoint.driver_state(), checkpoint.history()
    )
    return Start(checkpoint, trainer_state, own)
