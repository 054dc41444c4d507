"""Gathers rows by index from loaded blocks, and returns them as the NumPy columns of several micro-batches."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data import columns

_MIN_CHUNK_BYTES = 1 << 20


class _Chunk:
    """A record batch, with NumPy views of the columns that allow one."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.arrays = {name: columns.as_dense(batch[name]) for name in batch.schema.names}
        """Each column's NumPy view, or None. Indexing a view is about ten times as fast as Arrow's `take`."""


class LoadedBlock:
    """A block in a worker's memory. It is copied only to merge chunks that are too small to index efficiently."""

    def __init__(self, table: pa.Table) -> None:
        self.nbytes = table.nbytes
        if self.nbytes < _MIN_CHUNK_BYTES * len(table.to_batches()):
            table = table.combine_chunks()
        self.chunks = [_Chunk(batch) for batch in table.to_batches() if batch.num_rows]
        self.starts = np.cumsum([0, *(chunk.batch.num_rows for chunk in self.chunks[:-1])])


def gather(
    blocks: Mapping[int, LoadedBlock], rows: np.ndarray, sizes: Sequence[int]
) -> list[dict[str, np.ndarray]]:
    """Returns the columns of consecutive micro-batches, which take `sizes` rows each from `rows`.

    `blocks` is keyed by each block's first row, in ascending order. A micro-batch's dtypes and shapes don't
    depend on the others that are gathered with it.
    """
    every_chunk = [chunk for block in blocks.values() for chunk in block.chunks]
    starts = np.concatenate([first_row + block.starts for first_row, block in blocks.items()])
    chunk_ids = np.searchsorted(starts, rows, side="right") - 1
    chunks, offsets = (
        {chunk_id: every_chunk[chunk_id] for chunk_id in np.unique(chunk_ids).tolist()},
        rows - starts[chunk_ids],
    )
    first, *others = chunks.values()
    if odd := [chunk for chunk in others if chunk.arrays.keys() != first.arrays.keys()]:
        raise DataError(
            f"Some rows of the data have the columns {list(first.arrays)}, and others {list(odd[0].arrays)}. "
            "Give all rows the same columns."
        )
    edges = list(pairwise(accumulate(sizes, initial=0)))
    gathered = [_gather_column(name, chunks, chunk_ids, offsets, edges) for name in first.arrays]
    return [dict(zip(first.arrays, each, strict=True)) for each in zip(*gathered, strict=True)]


def _gather_column(
    name: str,
    chunks: Mapping[int, _Chunk],
    chunk_ids: np.ndarray,
    offsets: np.ndarray,
    edges: list[tuple[int, int]],
) -> list[np.ndarray]:
    arrays = {
        chunk_id: array for chunk_id, chunk in chunks.items() if (array := chunk.arrays[name]) is not None
    }
    if len(arrays) == len(chunks) and len({(array.dtype, array.shape[1:]) for array in arrays.values()}) == 1:
        whole = _take_from_arrays(arrays, chunk_ids, offsets)
        return [whole[start:stop] for start, stop in edges]
    kind, *kinds = (chunk.batch.schema.field(name).type for chunk in chunks.values())
    if all(other == kind for other in kinds):
        pieces, restore = _take_from_arrow(name, chunks, chunk_ids, offsets)
        column = pa.concat_arrays(pieces).take(restore) if len(pieces) > 1 else pieces[0]
        return [columns.to_numpy(column.slice(start, stop - start)) for start, stop in edges]
    apart = (
        _take_from_arrow(name, chunks, chunk_ids[start:stop], offsets[start:stop]) for start, stop in edges
    )
    return [columns.join(pieces)[restore] for pieces, restore in apart]


def _take_from_arrays(
    arrays: Mapping[int, np.ndarray], chunk_ids: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    any_array = next(iter(arrays.values()))
    if len(arrays) == 1:
        return any_array.take(offsets, axis=0)
    whole = np.empty((len(offsets), *any_array.shape[1:]), any_array.dtype)
    for chunk_id, array in arrays.items():
        picks = np.flatnonzero(chunk_ids == chunk_id)
        whole[picks] = array.take(offsets[picks], axis=0)
    return whole


def _take_from_arrow(
    name: str, chunks: Mapping[int, _Chunk], chunk_ids: np.ndarray, offsets: np.ndarray
) -> tuple[list[pa.Array], np.ndarray]:
    """Returns the rows taken from each chunk, and the permutation that restores their requested order."""
    by_chunk = np.argsort(chunk_ids, kind="stable")
    groups = np.split(by_chunk, np.flatnonzero(np.diff(chunk_ids[by_chunk])) + 1)
    pieces = [chunks[chunk_ids[picks[0]]].batch[name].take(offsets[picks]) for picks in groups]
    return pieces, np.argsort(by_chunk)
