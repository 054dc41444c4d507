"""Tells lasting differences in the workers' speeds from noise. It sees only numbers, and has no clock."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from raytrainer._core.compute_timer import ComputeTotals

# A window closes once every worker has taken this many steps, and one of them has computed for this long.
_WINDOW_STEPS, _WINDOW_SECONDS = 3, 0.25
# A difference must show in each of this many periods in a row, so a pause or a compilation never counts.
_PERIODS = 4
# Short periods catch a large difference soon. Long ones catch a small one among rows of uneven cost.
_WINDOWS_IN_A_PERIOD = (1, 4, 16)
# In each period it must exceed both of these: a logarithm of a ratio, and a number of standard errors.
_TOLERANCE, _STANDARD_ERRORS = 0.08, 3.0


class SpeedEstimate:
    """Each worker's time for a micro-batch. All count as equal until the evidence says otherwise.

    Workers are compared with each other over the same period, so what slows all of them changes nothing.
    """

    def __init__(self, totals: Sequence[ComputeTotals]) -> None:
        self._totals = np.array(totals, dtype=float)
        self._windows: deque[np.ndarray] = deque(maxlen=_PERIODS * max(_WINDOWS_IN_A_PERIOD))
        self._median_seconds = 1.0
        self._levels = np.zeros(len(totals))
        """The logarithm of each worker's time over the median worker's."""

    @property
    def seconds(self) -> list[float]:
        return (self._median_seconds * np.exp(self._levels)).tolist()

    def update(self, totals: Sequence[ComputeTotals]) -> bool:
        """Take a new reading of every worker's totals. Returns whether `seconds` has changed."""
        window = np.array(totals, dtype=float) - self._totals
        steps, _, seconds, _ = window.T
        if steps.min() < _WINDOW_STEPS or seconds.max() < _WINDOW_SECONDS:
            return False
        self._totals += window
        self._windows.append(window)
        for length in _WINDOWS_IN_A_PERIOD:
            recent = list(self._windows)[-_PERIODS * length :]
            if len(recent) == _PERIODS * length and self._revise(
                np.sum(np.split(np.array(recent), _PERIODS), axis=1)
            ):
                self._windows.clear()  # The older ones would argue for the old estimate.
                return True
        return False

    def _revise(self, periods: np.ndarray) -> bool:
        """`periods` holds `ComputeTotals` by period and rank."""
        _, counts, seconds, squares = np.moveaxis(periods, -1, 0)
        timed = np.flatnonzero((seconds > 0).all(axis=0))
        if len(timed) < 2:
            return False
        counts, seconds, squares = counts[:, timed], seconds[:, timed], squares[:, timed]
        means = seconds / counts
        medians = np.median(np.log(means), axis=1, keepdims=True)
        levels = np.log(means) - medians
        # Rows of uneven cost fall on all workers alike, so the relative variance is pooled over them.
        variance = max(0, (squares / means**2 - counts).sum() / max(1, (counts - 1).sum()))
        margins = np.maximum(_TOLERANCE, _STANDARD_ERRORS * np.sqrt(variance / counts))
        errors = levels - self._levels[timed]
        is_wrong = (errors > margins).all(axis=0) | (errors < -margins).all(axis=0)
        if not is_wrong.any():
            return False
        found = np.median(levels, axis=0)
        # A worker that has recovered is exactly as quick again.
        found[np.abs(found) < margins.mean(axis=0)] = 0
        self._levels[timed[is_wrong]] = found[is_wrong]
        self._median_seconds = float(np.exp(np.median(medians)))
        return True
