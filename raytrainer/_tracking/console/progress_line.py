"""Formats a run's progress as one line: position, loss, speed, workers and time left."""

import time
from collections import deque
from typing import NamedTuple

from raytrainer._core.settings import Plan
from raytrainer._driver.reporter import StepStatus
from raytrainer._tracking.console.tables import number

_WINDOW_SECONDS = 20.0
_SAMPLE_SECONDS = 0.2


class _Sample(NamedTuple):
    """The run's progress at one moment."""

    time: float
    rows: int
    done: float | None


class ProgressLine:
    """Tracks recent progress, to estimate the speed and the time left."""

    def __init__(self, plan: Plan, total_steps: int | None) -> None:
        self.status: StepStatus | None = None
        self.done: float | None = None
        """The fraction of the run that is done, if its length is known."""
        self._plan, self._total_steps = plan, total_steps
        self._rows = 0
        self._epoch_steps: float | None = None
        self._samples: deque[_Sample] = deque()

    def add(self, status: StepStatus) -> None:
        if self.status and status.epoch > self.status.epoch > 0:
            self._epoch_steps = self.status.step / self.status.epoch
        self._rows += status.rows
        total = self._total_steps or (self._epoch_steps or 0) * (self._plan.epochs or 0)
        self.done = min(1.0, status.step / total) if total else None
        now = time.monotonic()
        if not self._samples or now - self._samples[-1].time >= _SAMPLE_SECONDS:
            self._samples.append(_Sample(now, self._rows, self.done))
            while len(self._samples) > 2 and now - self._samples[0].time > _WINDOW_SECONDS:
                self._samples.popleft()
        self.status = status  # Set this last, since another thread draws as soon as it is set.

    def describe(self) -> str:
        status, first = self.status, self._samples[0]
        assert status
        # Rates leave out the slow first step, and need at least two samples.
        seconds = time.monotonic() - first.time if len(self._samples) > 1 else None
        parts = [
            f"epoch {status.epoch}" + (f"/{self._plan.epochs}" if self._plan.epochs else ""),
            f"step {status.step:,}" + (f"/{self._total_steps:,}" if self._total_steps else ""),
            *([] if status.loss is None else [f"loss {number(status.loss)}"]),
            *([f"{(self._rows - first.rows) / seconds:,.0f} rows/s"] if seconds else []),
            counted(status.workers, "worker"),
        ]
        if seconds and self.done is not None and first.done is not None and self.done > first.done:
            parts.append(f"{duration(seconds * (1 - self.done) / (self.done - first.done))} left")
        return "  ".join(parts)


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"
