"""Limits on a file's width, depth and expansion. Without them, a small file could fill the memory."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer._core.errors import DataError
from raytrainer._data.columns import is_list
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import TABLE_BYTES, check_row_size

MAX_COLUMNS = 100_000
MAX_DEPTH = 100
MAX_ROW_CHARACTERS = 1 << 26
MAX_TABLE_BYTES = 1 << 26
_MAX_UNPACKING_RATIO, _ALWAYS_UNPACKED_BYTES = 1000, 1 << 28
_MAX_DECODING_RATIO, _ALWAYS_DECODED_BYTES = 10_000, 1 << 30
_LEAVE_IT_OUT = "Leave the repeated column out with rt.Files(columns=...), or write smaller files."


def check_width(entry: FileEntry, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{entry} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Store them as one column of "
            "lists, or choose some with rt.Files(columns=...)."
        )


def decompressed_chunks(entry: FileEntry) -> Iterator[bytes]:
    """Yields a file's bytes after any gzip or zstd decompression, and raises if they grow too large."""
    size, allowed = 0, max(_ALWAYS_UNPACKED_BYTES, _MAX_UNPACKING_RATIO * entry.size)
    with entry.open_decompressed() as source:
        while chunk := source.read(TABLE_BYTES):
            if (size := size + len(chunk)) > allowed:
                raise DataError(
                    f"{entry} unpacks to more than {allowed >> 20:,} MiB, and the limit is {_MAX_UNPACKING_RATIO:,} "
                    "times its size. If that is meant, unpack it first."
                )
            yield chunk


def max_decoded_bytes(entry: FileEntry) -> int:
    return max(_ALWAYS_DECODED_BYTES, _MAX_DECODING_RATIO * entry.size)


def check_expansion(entry: FileEntry, decoded: int, remedy: str = _LEAVE_IT_OUT) -> None:
    """Raises if a Parquet or Arrow file decodes to too many bytes, as one with a much repeated value can."""
    if decoded > (allowed := max_decoded_bytes(entry)):
        raise DataError(
            f"{entry} expands to more than {allowed >> 20:,} MiB, and the limit is {_MAX_DECODING_RATIO:,} times its "
            f"size or {_ALWAYS_DECODED_BYTES >> 30} GiB. {remedy}"
        )


def split_to_bounded_tables(entry: FileEntry, batch: pa.RecordBatch) -> Iterator[pa.Table]:
    """Splits a batch into tables that are small enough to decode, and raises if one row is too large."""
    size = decoded_bytes(batch)
    if size > MAX_TABLE_BYTES and len(batch) > 1:
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from split_to_bounded_tables(entry, half)
    else:
        check_row_size(entry, size, len(batch))
        yield pa.table(batch)


def decoded_bytes(batch: pa.RecordBatch) -> int:
    """Estimates a batch's size once dictionaries and views are expanded into a value for each row."""
    return sum(map(_decoded_bytes, batch.columns))


def _decoded_bytes(array: pa.Array) -> int:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _decoded_bytes(array.storage)
    if pa.types.is_dictionary(kind) and _is_binary(kind.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_dictionary(kind):
        return len(array) * _decoded_bytes(array.dictionary) // max(1, len(array.dictionary))
    if pa.types.is_run_end_encoded(kind):
        return len(array) * _decoded_bytes(array.values) // max(1, len(array.values))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        # Each view is four integers, of which the first is the length. Many may point at the same bytes.
        views = memoryview(array.buffers()[1] or b"").cast("B")[16 * array.offset :][: 16 * len(array)]
        return sum(views.cast("i")[::4])
    if pa.types.is_struct(kind):
        return sum(_decoded_bytes(array.field(index)) for index in range(kind.num_fields))
    if pa.types.is_map(kind):
        start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return _decoded_bytes(array.values[start:stop])
    if is_list(kind):
        return _decoded_bytes(array.flatten())
    return len(array) if pa.types.is_null(kind) else array.nbytes


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
