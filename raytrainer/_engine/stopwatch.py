"""Where a worker's time goes, by the host's clock alone: it never waits for the device."""

import time
from collections import defaultdict


class Stopwatch:
    def __init__(self) -> None:
        self.laps = 0
        """Rises while the worker gets anywhere."""
        self._seconds = defaultdict[str, float](float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Book the time since the last lap to `phase`."""
        now = time.perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now
        self.laps += 1

    def restart(self) -> None:
        self._seconds.clear()
        self._last = time.perf_counter()

    def read(self) -> dict[str, float]:
        return dict(self._seconds)
