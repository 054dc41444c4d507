"""Decides from measured times whether a helper process is worth having."""

import math

_FIRST_TRY_AFTER_SECONDS = 1.0
# Handing a step to the helper and taking it back costs about half a millisecond.
_MIN_SECONDS_A_STEP = 0.002
_MIN_SHARE_OF_TIME = 0.02
_STEPS_TO_JUDGE_A_HELPER = 32


class Costs:
    """A helper is tried once collating has taken a second. After each try that didn't pay, that time doubles."""

    def __init__(self) -> None:
        self.slowest = 0.0
        """The most seconds that a step's collating has taken in line."""
        self._threshold = _FIRST_TRY_AFTER_SECONDS
        self._since: float | None = None
        self._seconds, self._steps = 0.0, 0
        self._mean_in_line = self._saved = 0.0

    def wants_helper(self, now: float) -> bool:
        """Ask this before each step that has no helper."""
        if self._since is None or not self._steps or self._seconds < self._threshold:
            return False
        self._mean_in_line, seconds, elapsed = self._seconds / self._steps, self._seconds, now - self._since
        self._seconds, self._steps, self._since = 0.0, 0, now
        return self._mean_in_line >= _MIN_SECONDS_A_STEP and seconds >= _MIN_SHARE_OF_TIME * elapsed

    def note_in_line(self, seconds: float, now: float) -> None:
        self.slowest = max(self.slowest, seconds)
        if self._since is None:  # The first call pays for imports and caches, so it doesn't count.
            self._since = now
        else:
            self._seconds, self._steps = self._seconds + seconds, self._steps + 1

    def note_start(self, seconds: float) -> None:
        self._saved = -seconds

    def pays_off(self, seconds: float) -> bool:
        """Note how long a step took to get its batches from the helper. Returns whether to keep the helper."""
        self._saved += self._mean_in_line - seconds
        self._seconds, self._steps = self._seconds + seconds, self._steps + 1
        if self._steps < _STEPS_TO_JUDGE_A_HELPER:
            return True
        mean, self._seconds, self._steps = self._seconds / self._steps, 0.0, 0
        return mean < self._mean_in_line

    def note_stop(self) -> None:
        has_paid = self._saved > _FIRST_TRY_AFTER_SECONDS
        self._threshold = _FIRST_TRY_AFTER_SECONDS if has_paid else 2 * self._threshold
        self._seconds, self._steps, self._since, self._saved = 0.0, 0, None, 0.0

    def never_again(self) -> None:
        self._threshold, self._saved = math.inf, 0.0
