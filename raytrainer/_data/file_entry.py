"""A data file's location and size, and how to open it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._core.storage import Location

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst)$", re.IGNORECASE)
_CODEC_BY_MAGIC = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class FileEntry:
    """One file that was found under the user's paths."""

    location: Location
    size: int
    relative: str
    """The file's path below the folder or pattern that matched it."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def extension(self) -> str:
        name = COMPRESSED_SUFFIX.sub("", self.location.name).lower()
        return name.rpartition(".")[2] if "." in name else ""

    @property
    def is_remote(self) -> bool:
        return not self.location.is_local

    def open(self) -> pa.NativeFile:
        """Opens the stored bytes, and raises if the size has changed since the file was listed."""
        file = self.location.open()
        if file.size() != self.size:
            file.close()
            raise DataError(f"{self} has changed since it was listed. Leave the data as it is during a run.")
        return file

    def open_decompressed(self) -> pa.NativeFile:
        """Opens the file, decompressing it if it starts like gzip or zstd. A compressed file can't seek."""
        file = self.open()
        start = file.read_at(4, 0) if self.size else b""
        file.seek(0)
        codec = next((codec for magic, codec in _CODEC_BY_MAGIC.items() if start.startswith(magic)), None)
        return pa.input_stream(file, codec, _BUFFER_BYTES) if codec else file


@contextmanager
def translate_read_errors(file: FileEntry | Location, kind: str = "") -> Iterator[None]:
    """Turns I/O, Arrow and decoding errors into a `DataError` that names the file and its format."""
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        cause = str(error).strip().rstrip(".")[:500]
        raise DataError(
            f"Can't read {file}{kind and ' as '}{kind}: {cause}. "
            "Replace the file if it is damaged or cut short, or state its format with rt.Files(format=...)."
        ) from None
