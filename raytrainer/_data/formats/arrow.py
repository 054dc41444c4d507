"""Reads Arrow IPC files, in the file format or the stream format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats import limits
from raytrainer._data.formats.arrow_sizes import compressed_batches
from raytrainer._data.formats.base import DataFile, check_row_size, skip_rows
from raytrainer._data.formats.columnar import locate_row, register_extensions, seekable
from raytrainer._data.options import Options

_ARROW_FILE, _STREAM_END = b"ARROW1", b"\xff" * 4 + bytes(4)


@dataclass(frozen=True)
class ArrowFile(DataFile):
    """An Arrow IPC file. It can seek only in the file format, and only if it isn't wrapped in gzip or zstd."""

    TITLE = "Arrow"

    @classmethod
    def scan(cls, entry: FileEntry, options: Options) -> Self:
        segment_rows, sizes, decoded = [], [0], 0
        with seekable(entry) as (source, unpacked):
            register_extensions(schema := _open(source).schema)
            wanted = [at for at, name in enumerate(schema.names) if name in (options.columns or [name])]
            limits.check_width(entry, len(wanted))
            _check_compressed_sizes(entry, source)
            reader = _open(source)
            for batch in _batches(reader, 0):
                # The format has no checksums, and a corrupt offset would crash the process.
                batch.validate(full=True)
                limits.check_expansion(entry, decoded := decoded + limits.decoded_bytes(batch.select(wanted)))
                # Splitting the batch checks the size of each row.
                for _ in limits.split_to_bounded_tables(entry, batch.select(wanted)):
                    pass
                segment_rows.append(batch.num_rows)
                sizes.append(batch.nbytes)
            source.seek(-len(_STREAM_END), 2)
            if isinstance(reader, pa.RecordBatchStreamReader) and source.read() != _STREAM_END:
                raise OSError("the stream has no end mark")
        if unpacked or isinstance(reader, pa.RecordBatchStreamReader):
            return cls(entry, reader.schema, (sum(segment_rows),), sum(sizes), None)
        return cls(entry, reader.schema, tuple(segment_rows), sum(sizes), max(sizes))

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        first, skip = locate_row(self.segment_rows, skip)
        with seekable(self.entry) as (source, _):
            for batch in skip_rows(skip, _batches(_open(source), first)):
                yield from limits.split_to_bounded_tables(self.entry, batch.select(list(columns)))


def _check_compressed_sizes(entry: FileEntry, source: Any) -> None:
    """Checks the batches' sizes before any is read, since Arrow decompresses a whole batch at once."""
    total = 0
    for rows, size in compressed_batches(source, _is_file_format(source)):
        check_row_size(entry, size, rows)
        limits.check_expansion(entry, total := total + size, remedy="Write smaller files.")


def _is_file_format(source: Any) -> bool:
    source.seek(0)
    start = source.read(len(_ARROW_FILE))
    source.seek(0)
    return start == _ARROW_FILE


def _open(source: Any) -> Any:
    return pa.ipc.open_file(source) if _is_file_format(source) else pa.ipc.open_stream(source)


def _batches(reader: Any, first: int) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchStreamReader):
        return iter(reader)
    return map(reader.get_batch, range(first, reader.num_record_batches))
