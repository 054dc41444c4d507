"""Parquet and Arrow files."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raytrainer._data.formats.base import TABLE_BYTES, DataFile, check_row_size, skipping
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options

_MOST_TABLE_ROWS = 4096
_READ_BYTES = 1 << 18
_COLUMN_CURSOR_BYTES = 1 << 21  # a page, a dictionary and a read buffer
_ARROW_FILE, _STREAM_END = b"ARROW1", b"\xff" * 4 + bytes(4)
_VALUE_BYTES = {
    "INT_8": 1,
    "UINT_8": 1,
    "INT_16": 2,
    "UINT_16": 2,
    "INT32": 4,
    "FLOAT": 4,
    "INT64": 8,
    "DOUBLE": 8,
}


@contextmanager
def _seekable(entry: Entry) -> Iterator[tuple[Any, bool]]:
    """The file, and whether it had to be unpacked first."""
    with entry.open_plain() as source:
        if source.seekable():
            yield source, False
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(source, unpacked)
            unpacked.seek(0)
            yield unpacked, True


def _register_extensions(schema: pa.Schema) -> None:
    """Ray Data's tensors read as flat lists until it is imported, so open the file again after this."""
    if any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"ray.data.") for field in schema
    ):
        import ray.data  # noqa: F401


def _decoded_bytes(chunk: Any, column: Any) -> int:
    """Packed numbers may grow sixtyfold."""
    width = _VALUE_BYTES.get(column.converted_type) or _VALUE_BYTES.get(column.physical_type, 0)
    return max(chunk.total_uncompressed_size, width * chunk.num_values)


def _first_piece(pieces: Sequence[int], skip: int) -> tuple[int, int]:
    """The piece that holds a row, and the row's place in it."""
    for index, rows in enumerate(pieces):
        if skip < rows:
            return index, skip
        skip -= rows
    return len(pieces), 0


@dataclass(frozen=True)
class ParquetFile(DataFile):
    TITLE = "Parquet"
    SURVEY_READS_ROWS = False

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        with _seekable(entry) as (source, unpacked):
            footer = pq.read_metadata(source)
        _register_extensions(footer.schema.to_arrow_schema())
        schema = footer.schema.to_arrow_schema()
        schema = pa.schema([field for field in schema if not field.name.startswith("__index_level_")])
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        for group in groups:
            check_row_size(entry, group.total_byte_size, group.num_rows)
        largest = max(groups, key=lambda group: group.total_byte_size, default=None)
        chunks = [largest.column(index) for index in range(largest.num_columns)] if largest else []
        cursor = TABLE_BYTES + sum(
            min(_COLUMN_CURSOR_BYTES, chunk.total_uncompressed_size) for chunk in chunks
        )
        decoded = sum(
            _decoded_bytes(chunk, footer.schema.column(index)) for index, chunk in enumerate(chunks)
        )
        size = decoded * footer.num_rows // max(1, largest.num_rows) if largest else 0
        return cls(
            entry, schema, tuple(group.num_rows for group in groups), size, None if unpacked else cursor
        )

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        first, skip = _first_piece(self.pieces, skip)
        rows = max(1, min(_MOST_TABLE_ROWS, TABLE_BYTES * self.rows // max(1, self.size)))
        with _seekable(self.entry) as (source, _):
            # Page by page: by default a whole row group would be held.
            file = pq.ParquetFile(
                source, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            for group in range(first, len(self.pieces)):
                batches = file.iter_batches(rows, [group], list(columns), use_threads=False)
                yield from map(pa.table, skipping(skip if group == first else 0, batches))

    def digest(self) -> str:
        """With the footer, which has every column chunk's size and range of values."""
        with _seekable(self.entry) as (source, _):
            source.seek(-8, 2)
            source.seek(-8 - int.from_bytes(source.read(4), "little"), 2)
            return xxhash.xxh3_64_hexdigest(source.read() + super().digest().encode())


@dataclass(frozen=True)
class ArrowFile(DataFile):
    """The file format, which can seek, or the stream format."""

    TITLE = "Arrow"

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        pieces, sizes = [], [0]
        with _seekable(entry) as (source, unpacked):
            _register_extensions(_open_arrow(source).schema)
            reader = _open_arrow(source)
            for batch in _batches(reader, 0):
                batch.validate(full=True)  # the format has no checksums, and a bad offset would crash
                check_row_size(entry, batch.nbytes, batch.num_rows)
                pieces.append(batch.num_rows)
                sizes.append(batch.nbytes)
            source.seek(-len(_STREAM_END), 2)
            if isinstance(reader, pa.RecordBatchStreamReader) and source.read() != _STREAM_END:
                raise OSError("the stream has no end mark")
        if unpacked or isinstance(reader, pa.RecordBatchStreamReader):
            return cls(entry, reader.schema, (sum(pieces),), sum(sizes), None)
        return cls(entry, reader.schema, tuple(pieces), sum(sizes), max(sizes))

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        first, skip = _first_piece(self.pieces, skip)
        with _seekable(self.entry) as (source, _):
            yield from map(pa.table, skipping(skip, _batches(_open_arrow(source), first)))


def _open_arrow(source: Any) -> Any:
    source.seek(0)
    is_file = source.read(len(_ARROW_FILE)) == _ARROW_FILE
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def _batches(reader: Any, first: int) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchStreamReader):
        return iter(reader)
    return map(reader.get_batch, range(first, reader.num_record_batches))
