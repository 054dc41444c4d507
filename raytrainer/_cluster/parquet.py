"""Parquet files as a Ray data set.

It reads the same pieces with the same code as a run without Ray, so neither the order nor the types can
depend on how Ray would have split the files.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raytrainer._cluster import ray_internals
from raytrainer._data.files import Piece

_READS_WITHOUT_CPU = 2


class _Pieces(ray.data.Datasource):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def estimate_inmemory_data_size(self) -> int:
        return sum(piece.size for piece in self._pieces)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        return [
            ray.data.ReadTask(
                partial(_read, piece),
                BlockMetadata(num_rows=piece.rows, size_bytes=piece.size, input_files=None, exec_stats=None),
            )
            for piece in self._pieces
        ]


def _read(piece: Piece) -> list[pa.Table]:
    return [piece.read()]


def as_dataset(pieces: Sequence[Piece]) -> ray.data.Dataset:
    # Inside a Tune trial every CPU may be held by trials that wait for their data.
    cpus = 0 if ray_internals.held_by_this_process().get("CPU") else 1
    return ray.data.read_datasource(
        _Pieces(pieces),
        override_num_blocks=len(pieces),
        num_cpus=cpus,
        concurrency=None if cpus else _READS_WITHOUT_CPU,
    )
