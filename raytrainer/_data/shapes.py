"""Looks at data to learn its `Shape`. That reads rows, so on a cluster it runs in a task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raytrainer._core.settings import Plan
from raytrainer._data.catalog import Catalog, RowCatalog
from raytrainer._data.feed import Block, Shape
from raytrainer._data.fingerprint import fingerprint, leading, row_bytes
from raytrainer._data.order import LANES, window_for
from raytrainer._data.training_schema import TrainingSchema
from raytrainer._data.value_types import noting_types

_HASHED_WHOLE_BYTES = 1 << 27
_LEADING_ROWS = 32


def tables_of(blocks: Sequence[Block], skip: int = 0) -> Iterator[pa.Table]:
    for block in blocks:
        if skip < block.rows:
            yield block.load().slice(skip)
        skip = max(0, skip - block.rows)


def shape_of_blocks(blocks: Sequence[Block], plan: Plan) -> Shape:
    rows, window = sum(block.rows for block in blocks), window_for(plan, row_bytes(tables_of(blocks)))
    return Shape(rows, window, LANES, _counted(rows, _described(tables_of(blocks))))


def shape_of_catalog(catalog: Catalog, plan: Plan) -> tuple[Shape, int]:
    """And about how many bytes its rows take. None of it depends on whether they are then held or streamed."""
    width = row_bytes(catalog.tables(0))
    size, any_row = max(catalog.size, width * catalog.rows), isinstance(catalog, RowCatalog)
    if size <= _HASHED_WHOLE_BYTES and not any_row:
        known_by, read = _described(catalog.tables(0), replace(catalog.training_schema, types={})), "once"
    else:
        head = _described(leading(catalog.tables(0), _LEADING_ROWS), catalog.training_schema)
        known_by = {
            key.replace("values", "leading values", 1): head[key] for key in head
        } | catalog.identity()
        read = "row by row" if any_row else f"in {catalog.lanes} lanes"
    window = catalog.rows if any_row else window_for(plan, width)
    return Shape(catalog.rows, window, catalog.lanes, _counted(catalog.rows, known_by, read)), size


def describe_stretch(blocks: Sequence[Block], skip: int, rows: int) -> tuple[dict[str, Any], int]:
    """The fingerprint of some rows of a stream, and how wide they are."""
    return _described(leading(tables_of(blocks, skip), rows)), row_bytes(tables_of(blocks, skip))


def _described(tables: Iterable[pa.Table], training_schema: TrainingSchema | None = None) -> dict[str, Any]:
    """The rows' fingerprint, with what other splits need in order to be read alike."""
    training_schema, types = training_schema or TrainingSchema(), dict[str, str]()
    known_by = fingerprint(noting_types(tables, types))
    return known_by | replace(training_schema, types={**training_schema.types, **types}).facts()


def _counted(rows: int, known_by: dict[str, Any], read: str = "once") -> dict[str, Any]:
    """A resume compares the keys that both sides have, so `read` must differ where the others do."""
    return {"read": read, "rows": rows, **known_by}
