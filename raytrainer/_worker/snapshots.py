"""Snapshots: copies of the state in the workers' memory. Each part is held by its worker and by one backup."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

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
    staying = [rank for rank, info in enumerate(ranks) if not info.leaving]
    held: Counter[int | None] = Counter()
    backups: list[int | None] = []
    for rank, info in enumerate(ranks):
        costs = [
            (
                held[other] >= _MAX_COPIES_HELD,
                ranks[other].node == info.node,
                held[other],
                (other - rank) % len(ranks),
                other,
            )
            for other in staying
            if other != rank
        ]
        backups.append(min(costs)[-1] if costs else None)
        held[backups[-1]] += 1
    return backups


def locate_parts(held: Sequence[Collection[int]], parts: int) -> list[int] | None:
    """For each part, a rank that holds it. None if any part is gone."""
    holders = {part: rank for rank, own in enumerate(held) for part in own}
    return [holders[part] for part in range(parts)] if len(holders) == parts else None
