"""What Parquet and Arrow files have in common."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from raytrainer._data.formats.limits import unpacked_chunks
from raytrainer._data.listing import Entry


@contextmanager
def seekable(entry: Entry) -> Iterator[tuple[Any, bool]]:
    """The file, and whether it had to be unpacked first."""
    with entry.open_plain() as source:
        if source.seekable():
            yield source, False
            return
    with tempfile.TemporaryFile() as unpacked:
        unpacked.writelines(unpacked_chunks(entry))
        unpacked.seek(0)
        yield unpacked, True


def register_extensions(schema: pa.Schema) -> None:
    """Ray Data's tensors read as flat lists until it is imported, so open the file again after this."""
    if any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"ray.data.") for field in schema
    ):
        import ray.data  # noqa: F401


def first_piece(pieces: Sequence[int], skip: int) -> tuple[int, int]:
    """The piece that holds a row, and the row's place in it."""
    for index, rows in enumerate(pieces):
        if skip < rows:
            return index, skip
        skip -= rows
    return len(pieces), 0
