"""The `perf/` metrics. They depend on the cluster, unlike everything else in the history."""

import time
from collections import defaultdict

from raytrainer._engine.step import StepReport

_PHASES = ("data", "forward", "backward", "exchange", "update")
_MIN_SECONDS_APART = 2.0


class PerfMeter:
    def __init__(self) -> None:
        self.peak_memory = 0
        self._started = self._last_reading = time.monotonic()
        self._rows = self._steps = 0
        self._seconds = defaultdict[str, float](float)
        self._furthest_step = 0
        self._useful_seconds = 0.0

    def count(self, step: int, report: StepReport) -> None:
        self._rows += report.rows
        self._steps += 1
        for phase, seconds in report.seconds.items():
            self._seconds[phase] += seconds
        if step > self._furthest_step:  # A replayed step is no progress.
            self._furthest_step = step
            self._useful_seconds += sum(report.seconds.values())

    def read(self, workers: int, *, final: bool = False) -> dict[str, float]:
        """The means since the last reading, or nothing if that was only a moment ago."""
        now = time.monotonic()
        if not self._steps or (now - self._last_reading < _MIN_SECONDS_APART and not final):
            return {}
        values = {
            "rows_per_second": self._rows / (now - self._last_reading),
            **{f"{phase}_ms": 1000 * self._seconds[phase] / self._steps for phase in _PHASES},
            "peak_memory_mb": self.peak_memory / 2**20,
            "useful_share": self._useful_seconds / (now - self._started),
            "workers": workers,
        }
        self._last_reading, self._rows, self._steps = now, 0, 0
        self._seconds.clear()
        return {f"perf/{name}": value for name, value in values.items()}
