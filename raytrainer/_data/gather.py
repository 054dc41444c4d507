"""Picks scattered rows out of blocks, as the columns of several micro-batches."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data import columns

_LEAST_CHUNK_BYTES = 1 << 20


class _Chunk:
    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.arrays = {name: columns.as_dense(batch[name]) for name in batch.schema.names}
        """Views of the columns that are plain arrays, which NumPy indexes ten times as fast as Arrow."""


class Loaded:
    """A block in a worker's memory. It stays where Ray put it, unless its chunks are too small to be worth it."""

    def __init__(self, table: pa.Table) -> None:
        self.nbytes = table.nbytes
        if self.nbytes < _LEAST_CHUNK_BYTES * len(table.to_batches()):
            table = table.combine_chunks()
        self.chunks = [_Chunk(batch) for batch in table.to_batches() if batch.num_rows]
        self.starts = np.cumsum([0, *(chunk.batch.num_rows for chunk in self.chunks[:-1])])


def gather(
    blocks: Mapping[int, Loaded], rows: np.ndarray, sizes: Sequence[int]
) -> list[dict[str, np.ndarray]]:
    """`blocks` are keyed by their first rows, in order. A micro-batch's types don't depend on its neighbours."""
    every_chunk = [chunk for block in blocks.values() for chunk in block.chunks]
    starts = np.concatenate([first_row + block.starts for first_row, block in blocks.items()])
    homes = np.searchsorted(starts, rows, side="right") - 1
    chunks, places = {home: every_chunk[home] for home in np.unique(homes).tolist()}, rows - starts[homes]
    first, *others = chunks.values()
    if odd := [chunk for chunk in others if chunk.arrays.keys() != first.arrays.keys()]:
        raise DataError(
            f"Some rows of the data have the columns {list(first.arrays)}, and others {list(odd[0].arrays)}. "
            "Give all rows the same columns."
        )
    edges = list(pairwise(accumulate(sizes, initial=0)))
    gathered = [_gather_column(name, chunks, homes, places, edges) for name in first.arrays]
    return [dict(zip(first.arrays, each, strict=True)) for each in zip(*gathered, strict=True)]


def _gather_column(
    name: str,
    chunks: Mapping[int, _Chunk],
    homes: np.ndarray,
    places: np.ndarray,
    edges: list[tuple[int, int]],
) -> list[np.ndarray]:
    arrays = {home: array for home, chunk in chunks.items() if (array := chunk.arrays[name]) is not None}
    if len(arrays) == len(chunks) and len({(array.dtype, array.shape[1:]) for array in arrays.values()}) == 1:
        whole = _take_from_arrays(arrays, homes, places)
        return [whole[start:stop] for start, stop in edges]
    kind, *kinds = (chunk.batch.schema.field(name).type for chunk in chunks.values())
    if all(other == kind for other in kinds):
        pieces, back = _take_from_arrow(name, chunks, homes, places)
        column = pa.concat_arrays(pieces).take(back) if len(pieces) > 1 else pieces[0]
        return [columns.to_numpy(column.slice(start, stop - start)) for start, stop in edges]
    apart = (_take_from_arrow(name, chunks, homes[start:stop], places[start:stop]) for start, stop in edges)
    return [columns.join(pieces)[back] for pieces, back in apart]


def _take_from_arrays(arrays: Mapping[int, np.ndarray], homes: np.ndarray, places: np.ndarray) -> np.ndarray:
    any_array = next(iter(arrays.values()))
    if len(arrays) == 1:
        return any_array.take(places, axis=0)
    whole = np.empty((len(places), *any_array.shape[1:]), any_array.dtype)
    for home, array in arrays.items():
        picks = np.flatnonzero(homes == home)
        whole[picks] = array.take(places[picks], axis=0)
    return whole


def _take_from_arrow(
    name: str, chunks: Mapping[int, _Chunk], homes: np.ndarray, places: np.ndarray
) -> tuple[list[pa.Array], np.ndarray]:
    """A piece for each chunk, and the order that puts their rows back."""
    by_home = np.argsort(homes, kind="stable")
    groups = np.split(by_home, np.flatnonzero(np.diff(homes[by_home])) + 1)
    pieces = [chunks[homes[picks[0]]].batch[name].take(places[picks]) for picks in groups]
    return pieces, np.argsort(by_home)
