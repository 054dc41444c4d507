"""Adapters for data sets that have `__len__` and `__getitem__`, such as torch's and Hugging Face's."""

import os
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer._core.errors import DataError, users_traceback
from raytrainer._core.seeds import derive_seed, seed_generators
from raytrainer._data.dataset import RandomAccessDataset
from raytrainer._data.extension_types import NESTED
from raytrainer._data.labels import names_in_dataset
from raytrainer._data.training_schema import TrainingSchema

_USE_PLAIN_VALUES = "Use dense tensors, arrays, images, numbers or text, or lists and dicts of them."
_PLAIN_TYPES = {bool, int, float, str, bytes, type(None)}


class MapStyleDataset(RandomAccessDataset):
    """Wraps a map-style data set, and turns its items into rows.

    `__getitem__` may augment, so it is called again in every epoch, seeded by the epoch and the item's index.
    """

    is_deterministic = False

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.rows = dataset, len(dataset)
        self.training_schema = TrainingSchema(labels=names_in_dataset(dataset))
        self._dtype = sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else None

    def take(self, rows: np.ndarray, seed: int = 0, epoch: int = 0) -> pa.Table:
        # A Ray process doesn't inherit the driver's default dtype.
        if self._dtype and sys.modules["torch"].get_default_dtype() != self._dtype:
            sys.modules["torch"].set_default_dtype(self._dtype)
        items = [self._item(row, derive_seed(seed, "row", epoch, row)) for row in rows.tolist()]
        for row, item in zip(rows, items, strict=True):
            if item.keys() != items[0].keys():
                raise DataError(
                    f"Item {row} of the data set has {list(item)}, and item {rows[0]} has {list(items[0])}. "
                    "Give all items the same entries."
                )
        return pa.table({name: _column(name, [item[name] for item in items]) for name in items[0]})

    def _item(self, row: int, seed: int) -> dict[str, Any]:
        seed_generators(seed)
        try:
            item = self._dataset[row]
        except Exception as error:
            raise DataError(f"The data set raised for item {row}:\n\n{users_traceback(error)}") from None
        if isinstance(item, tuple) and hasattr(item, "_asdict"):
            item = item._asdict()
        elif isinstance(item, tuple) or (isinstance(item, list) and not all(map(np.isscalar, item))):
            item = {f"item_{index}": value for index, value in enumerate(item)}
        named = item if isinstance(item, Mapping) else {"item": item}
        try:
            values = {str(name): _plain(value) for name, value in named.items()}
        except (RecursionError, TypeError) as error:
            raise DataError(
                f"Item {row} of the data set can't be read: {error}. {_USE_PLAIN_VALUES}"
            ) from None
        return {name: value[()] if isinstance(value, np.ndarray) else value for name, value in values.items()}


class HuggingFaceDataset(RandomAccessDataset):
    """Wraps a Hugging Face data set whose rows can be read straight from its Arrow table."""

    def __init__(self, dataset: Any) -> None:
        output = dataset.format
        self.columns = dataset.column_names if output["output_all_columns"] else list(output["columns"])
        self._dataset, self.rows = dataset.with_format("arrow", columns=self.columns), len(dataset)
        labels = names_in_dataset(dataset)
        self.training_schema = TrainingSchema(
            labels={name: labels[name] for name in labels if name in self.columns}
        )
        self.size = dataset.data.nbytes * self.rows // max(1, dataset.data.num_rows)

    @staticmethod
    def is_plain_arrow(dataset: Any) -> bool:
        """Returns whether the data set has no transform, and no column that needs decoding."""
        decoded = sys.modules["datasets"].features.features.require_decoding
        return dataset.format["type"] != "custom" and not any(map(decoded, dataset.features.values()))

    def take(self, rows: np.ndarray, seed: int = 0, epoch: int = 0) -> pa.Table:
        table = self._dataset[rows.tolist()].select(self.columns)
        return pa.table({name: _stored(table[name].combine_chunks()) for name in table.column_names})


def _stored(column: pa.Array) -> pa.Array:
    """Unwraps Hugging Face's array types into nested lists, which a worker can read without importing it."""
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _plain(value: Any) -> Any:
    """Converts a value to built-in types and NumPy arrays, which a worker can read without the user's classes.

    `map_leaves` can't do this, since it keeps the containers' classes.
    """
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if type(value) in _PLAIN_TYPES or isinstance(value, np.generic):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(value) if set(map(type, value)) <= _PLAIN_TYPES else [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    if hasattr(value, "__array_interface__"):
        # The array is copied, since the data set may reuse its memory.
        array = np.array(value)
        return _plain(array.tolist()) if array.dtype.kind in "OSU" else array
    # This turns a subclass of str, such as an enum, into a plain string.
    if isinstance(value, str):
        return str.__str__(value)
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), value)


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        if any(isinstance(value, np.ndarray | dict | list) for value in values):
            return NESTED.array(_as_arrays(values) or values)
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"{name!r} of the data set's items can't become a column: {error}. {_USE_PLAIN_VALUES} Give a number "
            "or a text one type in all items."
        ) from None


def _as_arrays(values: list[Any]) -> list[np.ndarray] | None:
    """Converts flat lists of numbers, such as tokens, to arrays of one dtype, which decode much faster."""
    if not all(isinstance(value, list) for value in values):
        return None
    kinds = set(map(type, chain.from_iterable(values)))
    if not kinds or not kinds <= {int, float}:
        return None
    return [np.array(value, np.float64 if float in kinds else np.int64) for value in values]
