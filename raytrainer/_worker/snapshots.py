"""Copies of the state in workers' memory: each keeps its own part, and another worker keeps it too."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from raytrainer._checkpoint.parts import Extent, Parts
from raytrainer._comm.group import Group
from raytrainer._core.tensorfile import Allocate, header_of

# Or a lone worker on a new node would keep the whole state. Without a copy there, storage still has one.
_MOST_WARDS = 2


@dataclass(frozen=True)
class RankInfo:
    """Where a rank sits."""

    node: str
    leaving: bool = False


@dataclass(frozen=True)
class HeldSnapshot:
    """A snapshot whose parts all still exist."""

    number: int
    holders: list[int]
    """For each part, a rank that holds it."""


def choose_keepers(ranks: Sequence[RankInfo]) -> list[int | None]:
    """For each rank, who keeps the second copy: a worker that stays, and on another node if possible."""
    staying = [rank for rank, seat in enumerate(ranks) if not seat.leaving]
    burden: Counter[int] = Counter()
    keepers: list[int | None] = []
    for rank, seat in enumerate(ranks):
        costs = [
            (
                burden[other] >= _MOST_WARDS,
                ranks[other].node == seat.node,
                burden[other],
                (other - rank) % len(ranks),
                other,
            )
            for other in staying
            if other != rank
        ]
        keepers.append(min(costs)[-1] if costs else None)
        burden.update(keeper for keeper in keepers[-1:] if keeper is not None)
    return keepers


def locate_parts(held: Sequence[Collection[int]], parts: int) -> list[int] | None:
    """For each part, a rank that holds it. None if any part is gone."""
    holders = {part: rank for rank, own in enumerate(held) for part in own}
    return [holders[part] for part in range(parts)] if len(holders) == parts else None


class SnapshotShelf:
    """The parts that one worker holds, by snapshot number."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._snapshots: dict[int, dict[int, memoryview]] = {}

    def add(self, number: int, content: memoryview, group: Group, keepers: Sequence[int | None]) -> None:
        sizes = group.share(len(content))
        wards = [rank for rank, keeper in enumerate(keepers) if keeper == group.rank]
        parts = {ward: self._allocate(sizes[ward]) for ward in wards}
        keeper = keepers[group.rank]
        group.swap([] if keeper is None else [(keeper, content)], parts.items())
        self._snapshots[number] = parts | {group.rank: content}

    def keep_only(self, number: int | None) -> None:
        self._snapshots = {key: parts for key, parts in self._snapshots.items() if key == number}

    def held(self, number: int) -> list[int]:
        return list(self._snapshots.get(number, {}))

    def served_by(self, rank: int, snapshot: HeldSnapshot) -> dict[int, memoryview]:
        here = self._snapshots.get(snapshot.number, {})
        return {part: here[part] for part, holder in enumerate(snapshot.holders) if holder == rank}

    def open(self, snapshot: HeldSnapshot, group: Group) -> Parts:
        """All workers must open it, and fetch from it, together: each serves the others' requests."""
        here, holders = self._snapshots.get(snapshot.number, {}), snapshot.holders
        served = [
            (part, header_of(each).hex()) for part, each in self.served_by(group.rank, snapshot).items()
        ]
        headers = dict(pair for share in group.share(served) for pair in share)

        def read(extents: Sequence[Extent]) -> list[np.ndarray]:
            elsewhere = {e: np.empty(e.stop - e.start, np.uint8) for e in extents if e.part not in here}
            requests = group.share([(e.part, e.start, e.stop) for e in elsewhere])
            outgoing = [
                (rank, here[part][start:stop])
                for rank, wanted in enumerate(requests)
                for part, start, stop in wanted
                if holders[part] == group.rank
            ]
            group.swap(outgoing, [(holders[e.part], content.data) for e, content in elsewhere.items()])
            return [
                elsewhere[e] if e in elsewhere else np.array(here[e.part][e.start : e.stop]) for e in extents
            ]

        return Parts([bytes.fromhex(headers[part]) for part in range(len(holders))], read)
