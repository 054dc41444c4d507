"""Keeps MLflow's copies of a run's checkpoints in sync with the run's storage."""

import logging
from collections.abc import Callable

from raytrainer._checkpoint.format import MANIFEST
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.errors import CheckpointError
from raytrainer._core.secrets import redact
from raytrainer._core.storage import Location
from raytrainer._tracking.mlflow.artifacts import Artifacts, NotDeletedError

log = logging.getLogger(__name__)


class CheckpointMirror:
    """Uploads the wanted checkpoints to MLflow, and deletes the copies that they replace."""

    def __init__(self, store: RunStore) -> None:
        self.wanted: list[Location] = []
        """The checkpoints that MLflow should hold, oldest first. They may change during an update."""
        self._store, self._warned = store, False

    def update(self, artifacts: Artifacts, after_a_file: Callable[[], None]) -> None:
        while wanted := self.wanted:
            missing = [folder for folder in wanted if folder.name not in artifacts.whole_checkpoints()]
            # Upload the newest first, so that a slow server skips outdated ones.
            for folder in missing[-1:]:
                try:
                    with self._store.holding(folder.name):
                        artifacts.upload_checkpoint(folder, after_a_file)
                except (CheckpointError, OSError):
                    if (folder / MANIFEST).exists():
                        raise
                    return  # Retention has deleted it, so a newer checkpoint is coming.
            self._prune(artifacts, wanted)
            if len(missing) <= 1:
                return

    def _prune(self, artifacts: Artifacts, wanted: list[Location]) -> None:
        try:
            artifacts.prune([folder.name for folder in wanted])
        except NotDeletedError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "MLflow's artifact store did not delete %s. If it never deletes, as on Databricks, it keeps "
                    "every checkpoint that it is sent. To send fewer, set Run.log_checkpoints to "
                    "'best_and_last' or 'none'.",
                    redact(str(error))[:500],
                )
