"""Times a worker's own work on its micro-batches, without its waits for other workers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from raytrainer._core.device import is_gpu


class ComputeTotals(NamedTuple):
    """Running sums since a worker started. The difference between two readings describes the time between them."""

    steps: int = 0
    micro_batches: int = 0
    seconds: float = 0.0
    squares: float = 0.0
    """The sum of each micro-batch's squared seconds, which gives their variance."""


class ComputeTimer:
    """On a GPU the host runs ahead, so the times come from events in the stream, once the GPU has passed them.

    Without a device it times nothing.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.totals = ComputeTotals()
        """Any thread may read this."""
        self._is_on, self._gpu = device is not None, device if device and is_gpu(device) else None
        self._marks: list[Any] | None = None
        """The starts and ends of the current micro-batch's stretches of work, in turn. None while nothing is timed."""
        self._unread: deque[list[Any]] = deque()

    def start(self, *, is_short: bool = False) -> None:
        """Start to time a micro-batch, unless it is a short one, which says little about the worker's speed."""
        self._marks = [self._mark()] if self._is_on and not is_short else None

    def stop(self) -> None:
        marks, self._marks = self._marks, None
        if marks is not None:
            self._unread.append([*marks, self._mark()])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time inside, whether it is the host or the stream that waits there."""
        marks, self._marks = self._marks, None
        if marks is not None:
            marks.append(self._mark())
        yield
        if marks is not None:
            marks.append(self._mark())
            self._marks = marks

    def abandon(self) -> None:
        """Forget the micro-batches of a step that failed, since they may have waited for a lost worker."""
        self._marks = None
        self._unread.clear()

    def end_step(self) -> None:
        """Add the finished micro-batches to the totals. It never waits for the GPU."""
        steps, count, total, squares = self.totals
        while self._unread and (not self._gpu or self._unread[0][-1].query()):
            marks = self._unread.popleft()
            seconds = sum(map(self._seconds_between, marks[::2], marks[1::2]))
            count, total, squares = count + 1, total + seconds, squares + seconds**2
        self.totals = ComputeTotals(steps + 1, count, total, squares)

    def _mark(self) -> Any:
        if not self._gpu:
            return time.perf_counter()
        event = torch.Event(self._gpu, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._gpu))
        return event

    def _seconds_between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._gpu else end - start
