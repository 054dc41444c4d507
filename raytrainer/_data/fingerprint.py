"""Hashes a data set's values, in a way that doesn't depend on how they are split into files and blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from raytrainer._data.columns import in_arrow_types, is_list, to_numpy
from raytrainer._data.extension_types import NESTED

_MEASURED_ROWS = 32


def leading(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yields the first `rows` rows of the tables."""
    for table in tables:
        yield table.slice(0, rows)
        if (rows := rows - table.num_rows) <= 0:
            return


def row_bytes(tables: Iterable[pa.Table]) -> int:
    """Returns the average size of the first rows, counting only their values and not Arrow's overhead."""
    size = rows = 0
    for table in leading(tables, _MEASURED_ROWS):
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        size += sum(
            len(memoryview(c).cast("B"))
            for chunk in chunks
            for name, c in _streams(chunk, "")
            if name.endswith("values")
        )
        rows += table.num_rows
    return size // max(1, rows)


def fingerprint(tables: Iterable[pa.Table]) -> dict[str, Any]:
    """Returns the column names and a hash of each column. It holds one table in memory at a time."""
    streams: dict[str, Any] = defaultdict(xxhash.xxh3_64)
    names: dict[str, None] = {}
    for table in tables:
        names |= dict.fromkeys(table.column_names)
        for name in table.column_names:
            for chunk in table[name].chunks:
                for stream, content in _streams(chunk, f"{name}\0"):
                    if len(content):
                        streams[stream].update(content)
    digests = {name: xxhash.xxh3_64() for name in sorted(names)}
    for stream in sorted(streams):
        digests[stream.partition("\0")[0]].update(streams[stream].digest())
    return {"columns": list(digests), **{f"values of {name}": d.hexdigest() for name, d in digests.items()}}


def _streams(array: pa.Array, path: str) -> Iterable[tuple[str, Any]]:
    """Flattens an array into named byte streams, which can be concatenated across blocks."""
    array = in_arrow_types(array)
    # Equal values may pickle to different bytes, so the decoded values are hashed.
    if array.type == NESTED:
        yield f"{path}values", b"".join(map(_canonical_bytes, array.to_pylist()))
        return
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    yield f"{path}nulls", _bytes_of(array.is_null())
    array, kind = array.drop_null() if array.null_count else array, array.type
    if not len(array):
        return
    if pa.types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _streams(child, f"{path}{field.name}.")
    elif is_list(kind):
        yield f"{path}lengths", _bytes_of(pc.list_value_length(array).cast(pa.int64()))
        yield from _streams(array.flatten(), f"{path}item.")
    elif pa.types.is_primitive(kind):
        yield f"{path}values", _bytes_of(array)
    else:
        array = _as_binary(array)
        offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array) + 1]
        yield f"{path}lengths", np.diff(offsets)
        yield f"{path}values", array.buffers()[2][offsets[0] : offsets[-1]] if offsets[-1] else b""


def _canonical_bytes(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"{%b}" % _canonical_bytes([list(pair) for pair in value.items()])
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(_canonical_bytes, value))
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.str}{value.shape}".encode() + value.tobytes()
    return repr(value).encode()


def _as_binary(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:
        # Decimals, maps and other rare types have no cast to binary.
        return pa.array([repr(value).encode() for value in array.to_pylist()], pa.large_binary())


def _bytes_of(array: pa.Array) -> np.ndarray:
    values = to_numpy(array)
    return (
        np.frombuffer(b"".join(repr(v).encode() for v in values), np.uint8)
        if values.dtype == object
        else values.view(np.uint8)
    )
