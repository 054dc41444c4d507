"""Files and folders on any pyarrow or fsspec filesystem. No operation relies on renaming."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat, takewhile
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs as pafs

from raytrainer._core.errors import CheckpointError, ConfigError, DamagedError, Error, PeerLostError
from raytrainer._core.filesystems import is_uri, open_filesystem
from raytrainer._core.secrets import without_credentials
from raytrainer._core.working_dir import on_this_node

T = TypeVar("T")
_RETRY_DELAYS = (0.2, 1.0, 3.0)
# pyarrow's S3 stream copies all that it is given, and uploads it in the background in pieces of 10 MiB. Waiting for
# each chunk bounds that copy, and a chunk of this size still gives a piece to each of its eight threads.
_CHUNK_BYTES = 80 << 20


@dataclass(frozen=True)
class Location:
    """A file or folder. `str()` gives its path or URI, without credentials."""

    filesystem: Any = field(compare=False)
    path: str
    uri: str

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> Self:
        text = os.fspath(text)
        if not is_uri(text):
            path = os.path.abspath(os.path.expanduser(text))
            return cls(pafs.LocalFileSystem(), path, path)
        try:
            filesystem, path = open_filesystem(text)
        except Exception as error:  # Each fsspec client raises its own error types.
            raise ConfigError(
                f"Can't open {text}: {error}. Use a local path, or a URI that pyarrow or fsspec knows."
            ) from None
        local = isinstance(filesystem, pafs.LocalFileSystem)
        return cls(filesystem, path.rstrip("/") or "/", path if local else without_credentials(text))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_local:
            vars(self).update(path=on_this_node(self.path), uri=on_this_node(self.uri))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        path = f"{self.path.rstrip('/')}/{name}"
        if self.is_local:
            return Location(self.filesystem, path, path)
        base, mark, query = self.uri.partition("?")
        part = name if self._is_fsspec else quote(name)  # fsspec doesn't unquote paths.
        return Location(self.filesystem, path, f"{base.rstrip('/')}/{part}{mark}{query}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    @property
    def _is_fsspec(self) -> bool:
        return isinstance(self.filesystem, pafs.PyFileSystem)

    def exists(self) -> bool:
        return self._info().type != pafs.FileType.NotFound

    def is_folder(self) -> bool:
        return self._info().type == pafs.FileType.Directory

    def size(self) -> int | None:
        return self._info().size

    def children(self) -> list[str]:
        selector = pafs.FileSelector(self.path, allow_not_found=True)
        return sorted(
            info.base_name for info in self.retrying("list", lambda: self.filesystem.get_file_info(selector))
        )

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        def read_once() -> bytes:
            with self.filesystem.open_input_stream(self.path, compression=None) as stream:
                return stream.read()

        return self.retrying("read", read_once)

    def write(self, content: "Content") -> None:
        self.retrying("write", lambda: self._write_once(content))

    def retrying(self, verb: str, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and retry if the storage fails. Reading a missing file raises `DamagedError`."""
        delays = list(_RETRY_DELAYS)
        while True:
            try:
                return attempt()
            except Exception as error:
                if isinstance(error, Error | PeerLostError) or not (
                    self._is_fsspec or isinstance(error, OSError)
                ):
                    raise
                if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                    raise DamagedError(f"{self} is missing or incomplete") from None
                if not delays or isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
                    raise CheckpointError(
                        f"Can't {verb} {self}: {error}. "
                        "Run.storage must be a writable folder with room left. Mend it, and run the command again."
                    ) from None
                time.sleep(delays.pop(0))

    def remove(self) -> None:
        def remove_once() -> None:
            with contextlib.suppress(FileNotFoundError):
                if self.filesystem.get_file_info(self.path).type == pafs.FileType.Directory:
                    self.filesystem.delete_dir(self.path)
                else:
                    self.filesystem.delete_file(self.path)

        self.retrying("delete", remove_once)

    def _info(self) -> pafs.FileInfo:
        return self.retrying("reach", lambda: self.filesystem.get_file_info(self.path))

    def _write_once(self, content: "Content") -> None:
        parent = self.path.rpartition("/")[0]
        if self.filesystem.type_name not in ("s3", "gcs"):  # Object stores have no folders.
            self.filesystem.create_dir(parent)
        with contextlib.ExitStack() as stack:
            chunks = _chunks_of(content, stack)
            stream = stack.enter_context(self.filesystem.open_output_stream(self.path, compression=None))
            unflushed = 0
            for chunk in chunks:
                if unflushed >= _CHUNK_BYTES:
                    stream.flush()
                    unflushed = 0
                stream.write(chunk)
                unflushed += len(chunk)
        if self.is_local:  # The data must be on disk before older checkpoints are deleted.
            _sync(self.path)
            with contextlib.suppress(OSError):  # Not every filesystem can sync a folder.
                _sync(parent)


Content: TypeAlias = bytes | memoryview | pa.Buffer | Location | Callable[[], Iterable[memoryview]]
"""Bytes, a file to copy, or a function that yields the bytes in pieces each time that it is called."""


def _chunks_of(content: Content, stack: contextlib.ExitStack) -> Iterator[pa.Buffer]:
    """A file is opened at once, so that a missing one fails before the copy is created."""
    sources: Iterable[pa.NativeFile]
    if isinstance(content, Location):
        sources = [stack.enter_context(content.open())]
    else:
        sources = map(pa.BufferReader, content() if callable(content) else [content])
    return (
        chunk for source in sources for chunk in takewhile(len, map(source.read_buffer, repeat(_CHUNK_BYTES)))
    )


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
