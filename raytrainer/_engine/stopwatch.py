"""Measures where a worker's time goes. It uses the host's clock, and never waits for the device."""

import time
from collections import defaultdict


class Stopwatch:
    def __init__(self) -> None:
        self.laps = 0
        """Counts the laps, which shows the driver that the worker makes progress."""
        self._seconds = defaultdict[str, float](float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Add the time since the last lap to `phase`."""
        now = time.perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now
        self.laps += 1

    def restart(self) -> None:
        self._seconds.clear()
        self._last = time.perf_counter()

    def read(self) -> dict[str, float]:
        return dict(self._seconds)
