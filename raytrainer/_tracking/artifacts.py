"""An MLflow run's files: its copies of the kept checkpoints, on their way there and back."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._checkpoint.store import newest_first, step_of
from raytrainer._storage import Location
from raytrainer._tracking.destination import Destination, import_mlflow

CHECKPOINTS = "checkpoints"


class Artifacts:
    def __init__(self, uri: str, destination: Destination) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        # Not the client, which can't delete artifacts.
        self._repository = get_artifact_repository(uri, tracking_uri=destination.uri)

    @classmethod
    def of_run(cls, run_id: str, destination: Destination) -> Self:
        run = import_mlflow().MlflowClient(destination.uri).get_run(run_id)
        return cls(run.info.artifact_uri, destination)

    def whole_checkpoints(self) -> list[str]:
        """Newest first."""
        return newest_first(name for name, whole in self._checkpoints.items() if whole)

    def upload(self, file: Location, folder: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            local = file if file.is_local else Location.parse(scratch) / file.name
            if local is not file:
                local.write(file)
            self._repository.log_artifact(local.path, folder)

    def upload_checkpoint(self, folder: Location, between_files: Callable[[], None]) -> None:
        """Skips the files that an earlier try sent. Sending them again would pass for progress for ever."""
        target = f"{CHECKPOINTS}/{folder.name}"
        sent = self._sizes(target) if folder.name in self._checkpoints else {}
        self._checkpoints[folder.name] = False
        for name in Checkpoint.open(folder).file_names():
            if name not in sent or sent[name] != (folder / name).size():
                self.upload(folder / name, target)
                between_files()
        self._checkpoints[folder.name] = True

    def prune(self, kept: Sequence[str]) -> None:
        """Once the newest kept one is whole here. A whole copy that is further on may be the last of its kind."""
        ahead = {name for name in self.whole_checkpoints() if step_of(name) > step_of(kept[-1])}
        for name in set(newest_first(self._checkpoints)) - ahead - set(kept):
            self._repository.delete_artifacts(f"{CHECKPOINTS}/{name}")
            del self._checkpoints[name]

    def download(self, path: str, into: str) -> Location:
        return Location.parse(self._repository.download_artifacts(path, into))

    @cached_property
    def _checkpoints(self) -> dict[str, bool]:
        """Each folder, and whether it is whole."""
        return {name: MANIFEST in self._sizes(f"{CHECKPOINTS}/{name}") for name in self._sizes(CHECKPOINTS)}

    def _sizes(self, folder: str) -> dict[str, int | None]:
        """The size of each entry, by its name. A folder has none."""
        entries = self._repository.list_artifacts(folder)
        return {os.path.basename(entry.path): entry.file_size for entry in entries}
