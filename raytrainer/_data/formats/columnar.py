"""Helpers that the Parquet and Arrow readers share."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.limits import decompressed_chunks


@contextmanager
def seekable(entry: FileEntry) -> Iterator[tuple[Any, bool]]:
    """Yields the open file, and whether it had to be decompressed into a temporary file to be seekable."""
    with entry.open_decompressed() as source:
        if source.seekable():
            yield source, False
            return
    with tempfile.TemporaryFile() as unpacked:
        unpacked.writelines(decompressed_chunks(entry))
        unpacked.seek(0)
        yield unpacked, True


def register_extensions(schema: pa.Schema) -> None:
    """Imports Ray Data if the schema has its tensor types, which otherwise read as flat lists.

    The caller must read the schema again afterwards.
    """
    if any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"ray.data.") for field in schema
    ):
        import ray.data  # noqa: F401


def locate_row(segment_rows: Sequence[int], skip: int) -> tuple[int, int]:
    """Returns the index of the segment that holds row `skip`, and the row's offset in that segment."""
    for index, rows in enumerate(segment_rows):
        if skip < rows:
            return index, skip
        skip -= rows
    return len(segment_rows), 0
