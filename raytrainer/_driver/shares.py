"""Given each worker's time for a micro-batch: how many each should take, and which workers hold the others up."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from raytrainer._core.settings import Plan
from raytrainer._data.steps import micro_batches, split_evenly

_MIN_SLOWDOWN = 1.25


@dataclass(frozen=True)
class StepWork:
    """The micro-batches of a full step."""

    count: int
    shortfall: float = 0.0
    """The part of a whole micro-batch that the last one lacks."""

    @classmethod
    def of(cls, plan: Plan, rows_in_epoch: int | None) -> Self:
        parts = micro_batches(range(min(plan.batch_size, rows_in_epoch or plan.batch_size)), plan)
        return cls(len(parts), max(0, 1 - len(parts[-1]) / len(parts[0])))

    def shares(self, seconds: Sequence[float], negligible: float) -> tuple[int, ...] | None:
        """The shares that end the step soonest. None if even ones take at most `negligible` seconds longer.

        Every worker keeps a whole micro-batch, since otherwise nobody would notice that it has recovered.
        """
        shares = [1] * len(seconds)
        shares[-1] += self.shortfall > 0
        if sum(shares) > self.count:
            return None
        next_ends = [(end + seconds[rank], rank) for rank, end in enumerate(self._ends(shares, seconds))]
        heapq.heapify(next_ends)
        for _ in range(self.count - sum(shares)):
            end, rank = next_ends[0]
            shares[rank] += 1
            heapq.heapreplace(next_ends, (end + seconds[rank], rank))
        gain = max(self._even_ends(seconds)) - max(self._ends(shares, seconds))
        return tuple(shares) if gain > negligible else None

    def slowdowns(self, seconds: Sequence[float], negligible: float) -> dict[int, float]:
        """The ranks that would delay an evenly divided step by being slow, each with its time over a fast worker's."""
        fast = sorted(seconds)[(len(seconds) - 1) // 4]
        on_time = max(self._even_ends([fast] * len(seconds))) + negligible
        return {
            rank: seconds[rank] / fast
            for rank, end in enumerate(self._even_ends(seconds))
            if end > on_time and seconds[rank] > _MIN_SLOWDOWN * fast
        }

    def _even_ends(self, seconds: Sequence[float]) -> list[float]:
        return self._ends(list(map(len, split_evenly(self.count, len(seconds)))), seconds)

    def _ends(self, shares: Sequence[int], seconds: Sequence[float]) -> list[float]:
        """When each worker has finished its share."""
        ends = [share * each for share, each in zip(shares, seconds, strict=True)]
        last = min(self.count, len(shares)) - 1
        ends[last] -= self.shortfall * seconds[last]
        return ends
