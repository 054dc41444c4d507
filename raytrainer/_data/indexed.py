"""Objects that have a length and give a row by its number: torch's map-style data sets, and Hugging Face's."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer._data.catalog import RowCatalog
from raytrainer._data.columns import to_arrow
from raytrainer._errors import DataError, users_traceback
from raytrainer._seeds import derive_seed, seed_generators


class ItemCatalog(RowCatalog):
    """`__getitem__` may augment, so it runs in every epoch, seeded by the epoch and the row."""

    repeats = False

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.rows = dataset, len(dataset)
        self._dtype = sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else None

    def take(self, rows: np.ndarray, seed: int = 0, epoch: int = 0) -> pa.Table:
        if self._dtype and sys.modules["torch"].get_default_dtype() != self._dtype:  # in a process of Ray's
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
        return {str(name): _plain(value) for name, value in named.items()}


class ArrowRowsCatalog(RowCatalog):
    """A Hugging Face data set whose rows need no decoding."""

    def __init__(self, dataset: Any) -> None:
        shown = dataset.format
        self.columns = dataset.column_names if shown["output_all_columns"] else list(shown["columns"])
        self._dataset, self.rows = dataset.with_format("arrow", columns=self.columns), len(dataset)
        self.size = dataset.data.nbytes * self.rows // max(1, dataset.data.num_rows)

    @staticmethod
    def suits(dataset: Any) -> bool:
        decoded = sys.modules["datasets"].features.features.require_decoding
        return dataset.format["type"] != "custom" and not any(map(decoded, dataset.features.values()))

    def take(self, rows: np.ndarray, seed: int = 0, epoch: int = 0) -> pa.Table:
        table = self._dataset[rows.tolist()].select(self.columns)
        return pa.table({name: _stored(table[name].combine_chunks()) for name in table.column_names})


def _stored(column: pa.Array) -> pa.Array:
    """Its array types are nested lists underneath, which need no import to be read."""
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (
            value if value and isinstance(value[0], int | float | str) else [_plain(item) for item in value]
        )
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    if isinstance(value, np.ndarray) or (hasattr(value, "__array_interface__") and not np.isscalar(value)):
        return np.array(value)[()]  # a copy: the data set may reuse its memory
    return value


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        return to_arrow(values)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"{name!r} of the data set's items can't become a column: {error}. Use tensors, arrays, images, "
            "numbers or text, of one type in all items."
        ) from None
