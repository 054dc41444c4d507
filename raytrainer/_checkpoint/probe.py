"""A driver's temporary folder, with which it proves that the storage is writable and that the workers share it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrainer._checkpoint.format import Checkpoint
from raytrainer._core.errors import CheckpointError, UnsharedStorageError
from raytrainer._core.storage import Location

_PREFIX = ".probe-"


class StorageProbe:
    def __init__(self, run_folder: Location, token: str) -> None:
        self._run_folder, self.folder = run_folder, run_folder / f"{_PREFIX}{token}"

    @contextmanager
    def present(self) -> Iterator[None]:
        """The folder exists inside this block."""
        (self.folder / "driver").write(b"")
        try:
            yield
        finally:
            with suppress(CheckpointError):
                self.folder.remove()
                if not self._run_folder.children():  # The run was refused before it began.
                    self._run_folder.remove()

    def stage(self, checkpoint: Checkpoint) -> Location:
        """Copy another run's checkpoint into the folder, where the workers can reach it."""
        copy = self.folder / "start"
        for file in checkpoint.file_names():
            (copy / file).write(checkpoint.folder / file)
        return copy


def check_shared(probe: Location, node: str) -> None:
    """On a worker: prove that it sees the driver's probe folder, and can write to it."""
    folder = probe.uri.partition(_PREFIX)[0]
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
