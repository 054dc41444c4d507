"""The two budgets of recovery: how often to take a snapshot, and how many failures to put up with."""

import time
from collections.abc import Callable

from raytrainer._errors import ClusterError

_SHARE_OF_TIME = 0.03
_LEAST_SECONDS_APART = 1.0


class SnapshotPacer:
    """Spaces snapshots so that they cost at most 3% of the time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._due = clock() + _LEAST_SECONDS_APART
        self._warm = False
        """The first snapshot falls among the start's imports, so its time says nothing of the next."""

    def is_due(self) -> bool:
        return self._clock() >= self._due

    def charge(self, seconds: float) -> None:
        """A snapshot has just held training up for this long."""
        earned = seconds * (1 / _SHARE_OF_TIME - 1) if self._warm else 0
        self._due, self._warm = self._clock() + max(_LEAST_SECONDS_APART, earned), True


class FailureBudget:
    """Counts the failures since the run last got further than ever before."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._failures = 0
        self._furthest_step = -1

    def spend(self, step: int, cause: str) -> None:
        self._failures = 1 if step > self._furthest_step else self._failures + 1
        self._furthest_step = max(self._furthest_step, step)
        if self._failures > self._max_restarts:
            raise ClusterError(
                f"Giving up at step {self._furthest_step}: {cause}. That makes {self._failures} in a row "
                f"without progress, and Cluster.max_restarts is {self._max_restarts}. Look at the nodes' "
                "memory and logs. The same command goes on from the last checkpoint."
            )
