"""Arrow columns as the NumPy arrays that `collate` is given, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_EXACT_IN_FLOAT64 = 2**53


def to_numpy(column: pa.Array) -> np.ndarray:
    """A writable array. Lists of numbers stack where all have one shape, and else stay a row each."""
    kind = column.type
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return np.array(column.to_numpy_ndarray())
    if pa.types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode())
    if is_list(kind) and _holds_numbers(kind):
        return _nested_to_numpy(column)
    if pa.types.is_nested(kind) or _floats_would_round(column):
        return _objects(column.to_pylist())
    return np.array(column.to_numpy(zero_copy_only=False))


def as_dense(column: pa.Array) -> np.ndarray | None:
    """What `to_numpy` gives, but read-only and uncopied, if all rows are numbers in one shape."""
    kind = column.type
    if column.null_count or not len(column):
        return None
    if isinstance(column, pa.FixedShapeTensorArray):
        return column.to_numpy_ndarray() if _is_uncopied(kind.value_type) else None
    if isinstance(column, pa.ExtensionArray):  # Ray Data's tensors
        shape = getattr(kind, "shape", [None])
        values = as_dense(column.storage) if None not in shape else None
        return None if values is None else values.reshape(len(column), *shape)
    if not is_list(kind):
        return column.to_numpy() if _is_uncopied(kind) else None
    lengths = pc.min_max(pc.list_value_length(column)).as_py()
    values = as_dense(column.flatten()) if lengths["min"] == lengths["max"] else None
    return None if values is None else values.reshape(len(column), lengths["min"], *values.shape[1:])


def to_arrow(rows: np.ndarray | Sequence[Any]) -> pa.Array:
    """Further dimensions become nested lists, so that a column's type doesn't depend on a batch's padding."""
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        count, length = rows.shape[:2]
        return _as_lists(to_arrow(rows.reshape(count * length, *rows.shape[2:])), [length] * count)
    if len(rows) and all(isinstance(row, np.ndarray) and row.ndim > 1 for row in rows):
        return _as_lists(pa.concat_arrays([to_arrow(row) for row in rows]), [len(row) for row in rows])
    if len(rows) and all(isinstance(row, dict) and row and row.keys() == rows[0].keys() for row in rows):
        return pa.StructArray.from_arrays(
            [to_arrow([row[key] for row in rows]) for key in rows[0]], list(rows[0])
        )
    if all(isinstance(row, list) for row in rows) and any(row and _is_compound(row[0]) for row in rows):
        return _as_lists(to_arrow([item for row in rows for item in row]), [len(row) for row in rows])
    return pa.array(rows)


def join(pieces: Sequence[pa.Array]) -> np.ndarray:
    """One array from pieces whose blocks disagree on the column's type."""
    arrays = [to_numpy(piece) for piece in pieces]
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return _objects([row for array in arrays for row in array])


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _floats_would_round(column: pa.Array) -> bool:
    """NumPy holds integers with gaps as float64."""
    if not column.null_count or not pa.types.is_integer(column.type):
        return False
    return any(abs(end or 0) > _EXACT_IN_FLOAT64 for end in pc.min_max(column).as_py().values())


def _is_compound(value: Any) -> bool:
    return isinstance(value, np.ndarray | dict | list)


def _is_uncopied(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _as_lists(items: pa.Array, lengths: Sequence[int]) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), items)


def _holds_numbers(kind: pa.DataType) -> bool:
    if is_list(kind):
        return _holds_numbers(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _nested_to_numpy(column: pa.Array) -> np.ndarray:
    values = to_numpy(column.flatten())
    if values.dtype == object and is_list(
        column.type.value_type
    ):  # images of several sizes: an array for each
        return _objects([to_numpy(row.values) if row.is_valid else None for row in column])
    if column.null_count:
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    elif pa.types.is_fixed_size_list(column.type):
        lengths = np.full(len(column), column.type.list_size)
    else:
        lengths = np.diff(column.offsets.to_numpy())
    if not column.null_count and len(column) and (lengths == lengths[0]).all():
        return values.reshape(len(column), lengths[0], *values.shape[1:])
    rows = np.split(values, np.cumsum(lengths)[:-1])
    return _objects(
        [row if valid else None for row, valid in zip(rows, column.is_valid().to_pylist(), strict=False)]
    )


def _objects(rows: Sequence[Any]) -> np.ndarray:
    return np.fromiter(rows, dtype=object, count=len(rows))
