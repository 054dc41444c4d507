"""Snapshots: copies of the state in the workers' memory. Each part is held by its worker and by one backup."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

from raytrainer._core.compute_timer import ComputeTotals

# Limits how many peers' parts one worker stores, so that a lone worker on a new node isn't given them all.
_MAX_COPIES_HELD = 2


@dataclass(frozen=True)
class RankInfo:
    """Where a worker runs, whether it has been given notice, and how long its micro-batches have taken."""

    node: str
    leaving: bool = False
    name: str = ""
    """Tells a person which worker it is, and on which machine."""
    compute: ComputeTotals = field(default_factory=ComputeTotals)


@dataclass(frozen=True)
class HeldSnapshot:
    """A snapshot whose parts all still exist."""

    number: int
    holders: list[int]
    """For each part, a rank that holds it."""


def choose_backups(ranks: Sequence[RankInfo]) -> list[int | None]:
    """For each rank, the rank that holds the second copy: one that stays, and on another node if possible."""
    held = [0] * len(ranks)
    backups: list[int | None] = []
    for rank, info in enumerate(ranks):
        costs: dict[int, tuple[bool, bool, int]] = {}
        for other in chain(range(rank + 1, len(ranks)), range(rank)):
            if not ranks[other].leaving:
                costs[other] = (held[other] >= _MAX_COPIES_HELD, ranks[other].node == info.node, held[other])
                if not any(costs[other]):  # None is better, and a large group has many more.
                    break
        backups.append(backup := min(costs, key=costs.__getitem__, default=None))
        if backup is not None:
            held[backup] += 1
    return backups


def locate_parts(held: Sequence[Collection[int]], parts: int) -> list[int] | None:
    """For each part, a rank that holds it. None if any part is gone."""
    holders = {part: rank for rank, own in enumerate(held) for part in own}
    return [holders[part] for part in range(parts)] if len(holders) == parts else None
