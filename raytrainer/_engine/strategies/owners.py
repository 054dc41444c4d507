"""Assigns each parameter an owner: the worker that sums its gradient, holds its optimizer state and updates it.

The modes "main" and "sharded" differ only in this assignment.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch

# Large tensors are cut so that a worker's share has at least this many pieces, which keeps the shares even.
_PIECES_PER_SHARE = 8


@dataclass(frozen=True)
class Ownable:
    name: str
    shape: tuple[int, ...]
    sliceable: bool = False
    pool: int = 0
    """Tensors that are updated together. Each pool is balanced by itself."""


@dataclass(frozen=True)
class Shard:
    """A parameter, or some of its rows, with its owner."""

    name: str
    owner: int
    rows: range | None = None

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.rows is None else tensor[self.rows.start : self.rows.stop]


def assign_owners(tensors: Sequence[Ownable], owners: int) -> list[Shard]:
    """Spread tensors over the first `owners` ranks by size. The shards keep the tensors' order."""
    shards: list[Shard] = []
    overall = [0] * owners
    for _, pool in groupby(sorted(tensors, key=lambda each: each.pool), lambda each: each.pool):
        loads = [(0, overall[rank], rank) for rank in range(owners)]
        heapq.heapify(loads)
        for size, name, rows in sorted(_pieces(list(pool), owners), key=lambda piece: -piece[0]):
            load, earlier, rank = loads[0]
            heapq.heapreplace(loads, (load + size, earlier, rank))
            overall[rank] += size
            shards.append(Shard(name, rank, rows))
    position = {tensor.name: index for index, tensor in enumerate(tensors)}
    return sorted(shards, key=lambda shard: (position[shard.name], shard.first_row))


def _pieces(tensors: list[Ownable], owners: int) -> list[tuple[int, str, range | None]]:
    largest = max(1.0, sum(math.prod(tensor.shape) for tensor in tensors) / owners / _PIECES_PER_SHARE)
    pieces: list[tuple[int, str, range | None]] = []
    for tensor in tensors:
        size = math.prod(tensor.shape)
        rows = tensor.shape[0] if tensor.sliceable and tensor.shape else 1
        count = min(owners, rows, math.ceil(size / largest))
        if count <= 1:
            pieces.append((size, tensor.name, None))
            continue
        for start, stop in pairwise(rows * part // count for part in range(count + 1)):
            pieces.append((size // rows * (stop - start), tensor.name, range(start, stop)))
    return pieces
