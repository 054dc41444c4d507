"""Explains how a worker's process ended, which Ray itself doesn't report."""

import re
import time
from collections.abc import Iterable

from raytrainer._ray.workers.handle import WorkerHandle

_FATAL = re.compile(r"Fatal Python error: (.+)")
_FORWARDING_SECONDS = 2.0


class CrashLog:
    """Collects the "Fatal Python error" lines that Ray forwards from crashing workers."""

    def __init__(self) -> None:
        self._signals: dict[tuple[str, str], str] = {}

    def read(self, address: str, pid: str, lines: Iterable[str]) -> None:
        """Scan lines that a worker's process has printed."""
        for match in filter(None, map(_FATAL.match, lines)):
            self._signals[address, pid] = match[1]

    def was_killed(self, worker: WorkerHandle) -> bool:
        """Whether it died without a crash report. `how_it_ended` waits for such a report, so call that first."""
        place = worker.place
        return worker.died and place is not None and (place.address, str(place.pid)) not in self._signals

    def how_it_ended(self, worker: WorkerHandle) -> str:
        if not worker.died or worker.place is None:
            return ""
        process, deadline = (
            (worker.place.address, str(worker.place.pid)),
            time.monotonic() + _FORWARDING_SECONDS,
        )
        while process not in self._signals and time.monotonic() < deadline:
            time.sleep(0.05)
        if process in self._signals:
            return f"Its process crashed ({self._signals[process]}), and its stack is in the output above."
        return (
            "Its process left no crash report. So it was killed, as by the kernel when memory runs out, or it "
            "called os._exit, or its node is gone."
        )
