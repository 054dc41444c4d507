"""Reads Parquet files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from raytrainer._core.errors import DataError
from raytrainer._data.columns import leaf_arrays
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats import base, limits
from raytrainer._data.formats.base import TABLE_BYTES, DataFile, check_row_size, skip_rows
from raytrainer._data.formats.columnar import locate_row, register_extensions, seekable
from raytrainer._data.formats.parquet_pages import oversized_value
from raytrainer._data.options import Options

_MAX_TABLE_ROWS = 4096
_READ_BYTES = 1 << 18
# This covers one column's page, dictionary and read buffer.
_COLUMN_CURSOR_BYTES = 1 << 21
_MAX_UNCHECKED_BYTES = 1 << 30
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
_OTHER_VALUE_BYTES = {"BOOLEAN": 1 / 8, "BYTE_ARRAY": 4, "INT96": 8}


@dataclass(frozen=True)
class ParquetFile(DataFile):
    """A Parquet file. Scanning it reads only the footer, and reading can start at any row group."""

    TITLE = "Parquet"
    SCAN_READS_ROWS = False

    @classmethod
    def scan(cls, entry: FileEntry, options: Options) -> Self:
        with seekable(entry) as (source, unpacked):
            footer = _read_footer(entry, source)
        register_extensions(footer.schema.to_arrow_schema())
        schema = footer.schema.to_arrow_schema()
        kept = [field for field in schema if not field.name.startswith("__index_level_")]
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        _check_footer(entry, footer, _leaf_numbers(footer, options.columns or schema.names))
        largest = max(groups, key=lambda group: group.total_byte_size, default=None)
        chunks = [largest.column(index) for index in range(largest.num_columns)] if largest else []
        cursor = TABLE_BYTES + sum(
            min(_COLUMN_CURSOR_BYTES, chunk.total_uncompressed_size) for chunk in chunks
        )
        decoded = sum(
            _decoded_bytes(chunk, footer.schema.column(index)) for index, chunk in enumerate(chunks)
        )
        size = decoded * footer.num_rows // max(1, largest.num_rows) if largest else 0
        segment_rows = tuple(group.num_rows for group in groups)
        return cls(entry, pa.schema(kept, schema.metadata), segment_rows, size, None if unpacked else cursor)

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        first, skip = locate_row(self.segment_rows, skip)
        rows = max(1, min(_MAX_TABLE_ROWS, TABLE_BYTES * self.rows // max(1, self.size)))
        with seekable(self.entry) as (source, _):
            reader = _GroupReader(self.entry, source, columns, rows)
            for group in range(first, len(self.segment_rows)):
                for batch in skip_rows(skip if group == first else 0, reader.batches(group)):
                    yield from limits.split_to_bounded_tables(self.entry, batch)

    def digest(self) -> str:
        """Also hashes the footer, which records the size and value range of every column chunk."""
        with seekable(self.entry) as (source, _):
            source.seek(-8, 2)
            source.seek(-8 - int.from_bytes(source.read(4), "little"), 2)
            return xxhash.xxh3_64_hexdigest(source.read() + super().digest().encode())


class _GroupReader:
    """Reads row groups in batches that fit in memory.

    The footer doesn't show how far text and bytes expand, since their encodings store a repeated value once.
    """

    def __init__(self, entry: FileEntry, source: Any, columns: Sequence[str], rows: int) -> None:
        self._entry, self._source, self._columns, self._rows = entry, source, list(columns), rows
        self._file = self._open()
        self._footer = self._file.metadata
        self._texts = [
            number
            for number in _leaf_numbers(self._footer, columns)
            if self._footer.schema.column(number).physical_type == "BYTE_ARRAY"
        ]
        self._is_measured = False

    def batches(self, group: int) -> Iterator[pa.RecordBatch]:
        for number in self._texts:
            chunk, column = self._footer.row_group(group).column(number), self._footer.schema.column(number)
            check_row_size(self._entry, oversized_value(self._source, chunk, column, base.MAX_ROW_BYTES), 1)
        rows, row_bytes = self._plan(group)
        if not self._is_measured and row_bytes * self._footer.num_rows > limits.max_decoded_bytes(
            self._entry
        ):
            self._measure()
        return self._file.iter_batches(rows, [group], self._columns, use_threads=False)

    def _plan(self, group: int) -> tuple[int, int]:
        """Returns how many rows to read at a time, and a bound on one row's size after decoding."""
        rows, chunks = max(1, self._footer.row_group(group).num_rows), self._encoded_chunks(group)
        # No value is longer than its chunk. If that bound is low enough, no dictionary has to be read.
        bound = sum(chunk.total_uncompressed_size * chunk.num_values for chunk in chunks) // rows
        if bound * min(
            rows, self._rows
        ) <= _MAX_UNCHECKED_BYTES and bound * self._footer.num_rows <= limits.max_decoded_bytes(self._entry):
            return self._rows, bound
        file = self._open_undecoded(group)
        row_bytes = sum(_longest_value(file, group, chunk) * chunk.num_values for chunk in chunks) // rows
        return max(1, min(self._rows, limits.MAX_TABLE_BYTES // max(1, row_bytes))), row_bytes

    def _measure(self) -> None:
        """Reads the encoded columns through, and raises if they would expand too far."""
        size = 0
        for group in range(self._footer.num_row_groups):
            if paths := [chunk.path_in_schema for chunk in self._encoded_chunks(group)]:
                file, rows = self._open_undecoded(group), self._plan(group)[0]
                for batch in file.iter_batches(rows, [group], paths, use_threads=False):
                    limits.check_expansion(self._entry, size := size + limits.decoded_bytes(batch))
        self._is_measured = True

    def _encoded_chunks(self, group: int) -> list[Any]:
        chunks = map(self._footer.row_group(group).column, self._texts)
        return [chunk for chunk in chunks if chunk.has_dictionary_page or _shares_prefixes(chunk)]

    def _open_undecoded(self, group: int) -> pq.ParquetFile:
        """Opens the file so that dictionary-encoded columns arrive as dictionaries, unexpanded."""
        paths = [
            chunk.path_in_schema for chunk in self._encoded_chunks(group) if _has_only_a_dictionary(chunk)
        ]
        return self._open(metadata=self._footer, read_dictionary=paths)

    def _open(self, **options: Any) -> pq.ParquetFile:
        # These options read page by page. By default Arrow would hold a whole row group.
        return pq.ParquetFile(
            self._source,
            buffer_size=_READ_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )


def _shares_prefixes(chunk: Any) -> bool:
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _has_only_a_dictionary(chunk: Any) -> bool:
    """Returns whether Arrow can read the chunk as a dictionary, which a delta encoding rules out."""
    return not any(name.startswith("DELTA") for name in chunk.encodings)


def _longest_value(file: pq.ParquetFile, group: int, chunk: Any) -> int:
    """Returns the length of the longest value in the chunk's dictionary, or else in its first row.

    Reading one row is enough, since the whole dictionary comes with it.
    """
    longest = 0
    for batch in file.iter_batches(1, [group], [chunk.path_in_schema], use_threads=False):
        for leaf in (leaf for column in batch.columns for leaf in leaf_arrays(column)):
            values = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
            longest = max(longest, pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py() or 0)
        break
    return longest


def _read_footer(entry: FileEntry, source: Any) -> Any:
    try:
        return pq.read_metadata(source)
    except OSError as error:
        if "too deeply nested" not in str(error):
            raise
    raise DataError(
        f"{entry} nests its columns deeper than the limit of {limits.MAX_DEPTH} levels, where a list counts twice. "
        "Flatten them, or store them as text."
    )


def _leaf_numbers(footer: Any, columns: Sequence[str]) -> list[int]:
    """Returns the indices of the Parquet columns that store `columns`. A nested column has one for each field."""
    wanted, paths = set(columns), (footer.schema.column(number).path for number in range(footer.num_columns))
    return [
        number
        for number, path in enumerate(paths)
        if any(path.rsplit(".", cuts)[0] in wanted for cuts in range(path.count(".") + 1))
    ]


def _check_footer(entry: FileEntry, footer: Any, numbers: Sequence[int]) -> None:
    limits.check_width(entry, len(numbers))
    widths, size = {number: _value_bytes(footer.schema.column(number)) for number in numbers}, 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunks = ((group.column(number), width) for number, width in widths.items())
        decoded = int(
            sum(max(chunk.total_uncompressed_size, width * chunk.num_values) for chunk, width in chunks)
        )
        check_row_size(entry, decoded, group.num_rows)
        limits.check_expansion(entry, size := size + decoded)


def _value_bytes(column: Any) -> float:
    return _number_bytes(column) or _OTHER_VALUE_BYTES.get(column.physical_type, column.length)


def _number_bytes(column: Any) -> int:
    return _VALUE_BYTES.get(column.converted_type) or _VALUE_BYTES.get(column.physical_type, 0)


def _decoded_bytes(chunk: Any, column: Any) -> int:
    """Estimates a column chunk's size in memory, where packed numbers may grow sixtyfold.

    The row order of large data sets depends on this estimate, so it must not change.
    """
    return max(chunk.total_uncompressed_size, _number_bytes(column) * chunk.num_values)
