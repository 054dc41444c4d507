"""Sorts what the user passed as data into the few kinds that are read differently."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrainer._data.feed import IndexedFeed, LocalBlock, check_not_empty
from raytrainer._data.files import Piece, find_pieces
from raytrainer._data.fingerprint import fingerprint
from raytrainer._errors import DataError
from raytrainer._settings import Plan

_BLOCK_BYTES = 1 << 27


@dataclass(frozen=True)
class Tables:
    tables: list[pa.Table]

    @property
    def schema(self) -> pa.Schema:
        return self.tables[0].schema


@dataclass(frozen=True)
class ParquetFiles:
    pieces: list[Piece]

    @property
    def schema(self) -> pa.Schema:
        return self.pieces[0].schema


@dataclass(frozen=True)
class RayDataset:
    dataset: Any


Source = Tables | ParquetFiles | RayDataset


def resolve(data: Any, label: str, plan: Plan | None = None) -> Source:
    """Check all that can be checked without a cluster. With a `plan`, the data must fill a step."""
    if _is_instance(data, "ray.data", "Dataset"):
        return RayDataset(data)
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        if "" in paths:
            raise DataError(f"The path of the {label} data is empty. Name a file, a folder or a pattern.")
        pieces = find_pieces(paths)
        check_not_empty(sum(piece.rows for piece in pieces), label, plan)
        return ParquetFiles(pieces)
    table = _as_table(data, label)
    check_not_empty(table.num_rows, label, plan)
    if len(set(table.column_names)) < table.num_columns:
        raise DataError(
            f"The {label} data has two columns of one name, among {table.column_names}. Rename one."
        )
    rows = max(1, table.num_rows * _BLOCK_BYTES // max(1, table.nbytes))
    return Tables([table.slice(start, rows).combine_chunks() for start in range(0, table.num_rows, rows)])


def read_here(source: Tables | ParquetFiles, plan: Plan) -> IndexedFeed:
    tables = source.tables if isinstance(source, Tables) else [piece.read() for piece in source.pieces]
    blocks = [LocalBlock(table) for table in tables]
    return IndexedFeed(blocks, plan, fingerprint(blocks))


def _as_table(data: Any, label: str) -> pa.Table:
    if isinstance(data, pa.Table | pa.RecordBatch):
        return pa.table(data)
    if not _is_instance(data, "pandas", "DataFrame"):
        raise DataError(
            f"The {label} data is a {type(data).__name__}. Pass a path or a list of paths to Parquet files, "
            "a ray.data.Dataset, a pyarrow table or a pandas frame."
        )
    try:
        return pa.Table.from_pandas(data, preserve_index=False)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(
            f"The {label} frame can't become a table: {error}. Each column needs a name of its own and one type. "
            "Pass arrays of several dimensions as nested lists."
        ) from None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, nothing is an instance of its classes."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
