"""An MLflow run's files: its copies of the kept checkpoints, on their way there and back."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property

from raytrainer._checkpoint.format import MANIFEST, Checkpoint
from raytrainer._checkpoint.store import newest_first, step_of
from raytrainer._core.storage import Location
from raytrainer._tracking.mlflow.destination import Destination

CHECKPOINTS = "checkpoints"


class NotDeletedError(Exception):
    """The store answers, but it has kept a checkpoint that it was told to delete."""


class Artifacts:
    def __init__(self, uri: str, destination: Destination) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        # Not the client, which can't delete artifacts.
        self._repository = get_artifact_repository(uri, tracking_uri=destination.uri)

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
        """Delete the copies that came before the newest kept checkpoint, which must be whole here.

        A later attempt's copies stay, since this driver may have been superseded without knowing it yet.
        So does a whole copy of a later step, which may be the last of its kind.
        """
        names = newest_first({*self._checkpoints, kept[-1]})
        ahead = {name for name in self.whole_checkpoints() if step_of(name) > step_of(kept[-1])}
        for name in names[names.index(kept[-1]) :]:
            if name not in ahead and name not in kept:
                self._delete(name)

    def download(self, path: str, into: str) -> Location:
        return Location.parse(self._repository.download_artifacts(path, into))

    def _delete(self, name: str) -> None:
        folder, cause = f"{CHECKPOINTS}/{name}", ""
        try:
            self._repository.delete_artifacts(folder)
        except Exception as error:  # in an outage, the listing below raises too
            cause = f" ({type(error).__name__}: {error})"
        if left := self._sizes(folder):  # some stores ignore a deletion without an error
            self._checkpoints[name] = MANIFEST in left
            raise NotDeletedError(f"{folder}{cause}")
        del self._checkpoints[name]

    @cached_property
    def _checkpoints(self) -> dict[str, bool]:
        """Each folder, and whether it is whole."""
        return {name: MANIFEST in self._sizes(f"{CHECKPOINTS}/{name}") for name in self._sizes(CHECKPOINTS)}

    def _sizes(self, folder: str) -> dict[str, int | None]:
        """The size of each entry, by its name. A folder has none."""
        entries = self._repository.list_artifacts(folder)
        return {os.path.basename(entry.path): entry.file_size for entry in entries}
