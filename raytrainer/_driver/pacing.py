"""The two budgets of recovery: how often to take a snapshot, and how many failures to put up with."""

import math
import statistics
from collections import deque
from collections.abc import Callable

from raytrainer._core.errors import ClusterError

_MIN_SHARE_OF_TIME, _MAX_SHARE_OF_TIME = 0.01, 0.02
_MIN_SECONDS_APART = 1.0
_MAX_CREDITED_DELAY = 0.5


class SnapshotPacer:
    """Spaces snapshots so that they cost about 1% of the time in steps, and more where failures are frequent.

    One odd measurement, as of a laptop that slept, moves the next snapshot only a little.
    """

    def __init__(self) -> None:
        self._step_seconds: deque[float] = deque(maxlen=9)
        self._seconds_to_go = _MIN_SECONDS_APART
        # The smallest of these costs is used. The zero hides the first two snapshots, which also fault pages in.
        self._costs = deque([0.0], maxlen=3)
        self._failures, self._seconds_in_steps = 0, 0.0

    @property
    def usual_step_seconds(self) -> float:
        return statistics.median_low(self._step_seconds or [0])

    def note_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)
        credited = min(seconds, self.usual_step_seconds + _MAX_CREDITED_DELAY)
        self._seconds_to_go -= credited
        self._seconds_in_steps += credited

    def note_failure(self) -> None:
        self._failures += 1

    def is_due(self) -> bool:
        return self._seconds_to_go <= 0

    def make_due(self) -> None:
        self._seconds_to_go = 0

    def note_snapshot(self, seconds: float) -> None:
        """Schedule the next snapshot, given that the last one held training up for this long."""
        self._costs.append(seconds)
        cost = min(self._costs)
        # Young's rule: a run loses least where snapshots cost as much as the steps that failures undo.
        best_share = math.sqrt(cost * self._failures / (2 * max(1, self._seconds_in_steps)))
        share = min(max(_MIN_SHARE_OF_TIME, best_share), _MAX_SHARE_OF_TIME)
        self._seconds_to_go = max(_MIN_SECONDS_APART, cost / share)


class FailureBudget:
    """Counts the failures since the run last got further than ever before."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._failures = 0
        self._furthest_step = -1

    def spend(self, step: int, cause: str, post_mortem: Callable[[], str]) -> None:
        self._failures = 1 if step > self._furthest_step else self._failures + 1
        self._furthest_step = max(self._furthest_step, step)
        if self._failures > self._max_restarts:
            raise ClusterError(
                f"Giving up: {cause}. That makes {self._failures} in a row without progress, and "
                f"Cluster.max_restarts is {self._max_restarts}.{post_mortem()}\nIf the same rows fail each time, "
                "look at those. Otherwise look at the nodes' memory and logs. The same command goes on from the "
                "last checkpoint."
            )
