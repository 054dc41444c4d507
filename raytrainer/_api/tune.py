"""A run inside a Ray Tune trial, which Tune may stop at any report."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raytrainer._driver.reporter import Reporter, RunInfo

_CONNECT_SECONDS = 30.0


class _AwaitTrackers(Reporter):
    """Tune gives an experiment's last trials ten seconds to end, too few to reach MLflow for the first time."""

    def __init__(self, trackers: Sequence[Reporter]) -> None:
        self._trackers = trackers

    def started(self, opening: RunInfo) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not all(tracker.run_id for tracker in self._trackers) and time.monotonic() < deadline:
            time.sleep(0.05)


@contextmanager
def tracked_in_any_trial(trackers: Sequence[Reporter]) -> Iterator[list[Reporter]]:
    """Yields the reporters to use for these trackers. Inside, a trial that is stopped gets time to save."""
    if "ray.tune" not in sys.modules:
        yield list(trackers)
        return
    from raytrainer._ray.internals import keeping_tune_waiting

    with keeping_tune_waiting() as in_a_trial:
        yield [*trackers, _AwaitTrackers(trackers)] if in_a_trial else list(trackers)
