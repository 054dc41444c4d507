"""Assigns each parameter an owner: the worker that sums its gradient, holds its optimizer state and updates it.

The modes "main" and "sharded" differ only in this assignment.

A stripe is a run of consecutive tensors that is divided evenly among the owners. One collective can then carry it,
with all links busy, as soon as the backward pass has left those layers.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from operator import attrgetter

import torch

# Large tensors are cut so that a worker's share has at least this many pieces, which keeps the shares even.
_PIECES_PER_SHARE = 8
# The first stripe of weights and the last of gradients travel while nothing computes, so more stripes waste less.
_MAX_STRIPES = 32
# But each message has a fixed cost. These sizes are in elements.
_MIN_STRIPE_SIZE, _MIN_MESSAGE_SIZE = 1 << 18, 1 << 16
_ALL_OWN_UP_TO_WORKERS = 8


@dataclass(frozen=True)
class Ownable:
    name: str
    shape: tuple[int, ...]
    sliceable: bool = False
    pool: int = 0
    """Tensors that are updated together. Each pool is balanced by itself."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The number of parts into which it can be cut."""
        return self.shape[0] if self.sliceable and self.size and self.shape else 1


@dataclass(frozen=True)
class Shard:
    """A parameter, or some of its rows, with its owner."""

    name: str
    owner: int
    rows: range | None = None
    stripe: int = field(default=0, compare=False)

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.rows is None else tensor[self.rows.start : self.rows.stop]


def assign_owners(tensors: Sequence[Ownable], owners: int) -> list[Shard]:
    """Spread tensors over the first `owners` ranks by size, with few cuts. The shards keep the tensors' order."""
    shards: list[Shard] = []
    overall = [0] * owners
    for pool in _pools(tensors):
        shards += _largest_first(pool, _piece_size(pool, owners), range(owners), [0] * owners, overall)
    return _in_order(shards, tensors)


def assign_stripes(tensors: Sequence[Ownable], owners: int) -> list[Shard]:
    """Spread tensors so that each stripe is divided evenly too, as far as its tensors can be cut."""
    shards: list[Shard] = []
    overall, stripe_of, numbers = [0] * owners, dict[str, int](), itertools.count()
    for pool in _pools(tensors):
        ranks = sorted(range(owners), key=overall.__getitem__)[: owner_count(pool, owners)]
        loads, piece_size = [0] * owners, _piece_size(pool, len(ranks))
        coarse = {each.name: each for each in pool if each.rows == 1 or each.size / each.rows > piece_size}
        shards += _largest_first(list(coarse.values()), piece_size, ranks, loads, overall)
        ranks.sort(key=lambda rank: (overall[rank], rank))
        for stripe in _stripes(pool, owners):
            stripe_of |= dict.fromkeys([each.name for each in stripe], next(numbers))
            shards += _level([each for each in stripe if each.name not in coarse], ranks, loads, overall)
    return _in_order([replace(shard, stripe=stripe_of[shard.name]) for shard in shards], tensors)


def _pools(tensors: Sequence[Ownable]) -> list[list[Ownable]]:
    by_pool = attrgetter("pool")
    return [list(pool) for _, pool in groupby(sorted(tensors, key=by_pool), by_pool)]


def _size_of(tensors: Sequence[Ownable]) -> int:
    return sum(tensor.size for tensor in tensors)


def _piece_size(pool: Sequence[Ownable], owners: int) -> float:
    return max(1.0, _size_of(pool) / owners / _PIECES_PER_SHARE)


def owner_count(pool: Sequence[Ownable], workers: int) -> int:
    """A small model on many workers has few owners, or all would exchange tiny messages with all."""
    return workers if workers <= _ALL_OWN_UP_TO_WORKERS else max(1, _size_of(pool) // _MIN_MESSAGE_SIZE)


def _stripes(pool: Sequence[Ownable], owners: int) -> Iterator[list[Ownable]]:
    least = max(_size_of(pool) / _MAX_STRIPES, _MIN_STRIPE_SIZE, owners * _MIN_MESSAGE_SIZE)
    stripe, size = list[Ownable](), 0
    for tensor in pool:
        if size >= least and len(tensor.shape) > 1:  # A bias stays with the weight before it.
            yield stripe
            stripe, size = [], 0
        stripe.append(tensor)
        size += tensor.size
    yield stripe


def _largest_first(
    tensors: Sequence[Ownable], piece_size: float, ranks: Sequence[int], loads: list[int], overall: list[int]
) -> list[Shard]:
    """Give each piece to the rank that has the least of this pool. Both lists of loads are updated."""
    shards, lightest = [], sorted((loads[rank], overall[rank], rank) for rank in ranks)
    pieces = [piece for tensor in tensors for piece in _pieces(tensor, piece_size, len(ranks))]
    for size, name, rows in sorted(pieces, key=lambda piece: -piece[0]):
        load, earlier, rank = lightest[0]
        heapq.heapreplace(lightest, (load + size, earlier, rank))
        loads[rank] += size
        overall[rank] += size
        shards.append(Shard(name, rank, rows))
    return shards


def _pieces(tensor: Ownable, piece_size: float, most: int) -> list[tuple[int, str, range | None]]:
    count = min(most, tensor.rows, math.ceil(tensor.size / piece_size))
    if count <= 1:
        return [(tensor.size, tensor.name, None)]
    cuts = pairwise(tensor.rows * part // count for part in range(count + 1))
    return [
        (tensor.size // tensor.rows * (stop - start), tensor.name, range(start, stop)) for start, stop in cuts
    ]


def _level(tensors: Sequence[Ownable], ranks: list[int], loads: list[int], overall: list[int]) -> list[Shard]:
    """Give each rank a run of rows, so that their loads become as equal as they can. Both lists are updated."""
    # Ranks that are already above the level that the others will reach get nothing.
    ascending = accumulate(sorted(loads[rank] for rank in ranks), initial=_size_of(tensors))
    level = min(total / count for count, total in enumerate(ascending) if count)
    ends = list(accumulate(max(0, level - loads[rank]) for rank in ranks))
    shards, at, offset = [], 0, 0
    for tensor in tensors:
        row_size, start = tensor.size // tensor.rows, 0
        while start < tensor.rows:
            stop = min(tensor.rows, round((ends[at] - offset) / row_size))
            if stop > start:
                rows = range(start, stop)
                shards.append(Shard(tensor.name, ranks[at], None if len(rows) == tensor.rows else rows))
                loads[ranks[at]] += len(rows) * row_size
                overall[ranks[at]] += len(rows) * row_size
                start = stop
            if stop < tensor.rows:  # This rank has its share.
                at += 1
        offset += tensor.size
    return shards


def _in_order(shards: list[Shard], tensors: Sequence[Ownable]) -> list[Shard]:
    position = {tensor.name: index for index, tensor in enumerate(tensors)}
    return sorted(shards, key=lambda shard: (position[shard.name], shard.first_row))
