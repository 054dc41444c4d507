"""Arrow files, in the file format or the stream format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from raytrainer._data.formats import limits
from raytrainer._data.formats.arrow_sizes import compressed_batches
from raytrainer._data.formats.base import DataFile, check_row_size, skipping
from raytrainer._data.formats.columnar import first_piece, register_extensions, seekable
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options

_ARROW_FILE, _STREAM_END = b"ARROW1", b"\xff" * 4 + bytes(4)


@dataclass(frozen=True)
class ArrowFile(DataFile):
    """Only the file format can seek."""

    TITLE = "Arrow"

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        pieces, sizes, decoded = [], [0], 0
        with seekable(entry) as (source, unpacked):
            register_extensions(schema := _open(source).schema)
            wanted = [at for at, name in enumerate(schema.names) if name in (options.columns or [name])]
            limits.check_width(entry, len(wanted))
            _check_compressed_sizes(entry, source)
            reader = _open(source)
            for batch in _batches(reader, 0):
                batch.validate(full=True)  # the format has no checksums, and a bad offset would crash
                limits.check_expansion(entry, decoded := decoded + limits.decoded_bytes(batch.select(wanted)))
                for _ in limits.in_bounded_tables(entry, batch.select(wanted)):  # this checks each row
                    pass
                pieces.append(batch.num_rows)
                sizes.append(batch.nbytes)
            source.seek(-len(_STREAM_END), 2)
            if isinstance(reader, pa.RecordBatchStreamReader) and source.read() != _STREAM_END:
                raise OSError("the stream has no end mark")
        if unpacked or isinstance(reader, pa.RecordBatchStreamReader):
            return cls(entry, reader.schema, (sum(pieces),), sum(sizes), None)
        return cls(entry, reader.schema, tuple(pieces), sum(sizes), max(sizes))

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        first, skip = first_piece(self.pieces, skip)
        with seekable(self.entry) as (source, _):
            for batch in skipping(skip, _batches(_open(source), first)):
                yield from limits.in_bounded_tables(self.entry, batch.select(list(columns)))


def _check_compressed_sizes(entry: Entry, source: Any) -> None:
    """Arrow unpacks a whole batch at once, with all its columns, so this must come before."""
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
