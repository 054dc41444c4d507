"""Time steps and recovery with many workers, on Ray and over TCP. Sleep stands in for the device.

All workers share this machine's cores. So what a cluster's hosts would do side by side is done here in turn.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import Job, Line
from report import spread

from support.processes import wait_until

DEVICE_SECONDS, ROWS_PER_WORKER = 0.3, 8
_STEADY_STEPS = 5


def by_step(lines: Sequence[Line]) -> list[list[Line]]:
    """The lines of each step that was taken, in order. A replayed step appears again."""
    steps, places = list[list[Line]](), dict[int, int]()
    for line in lines:
        if line.step not in places or any(each.pid == line.pid for each in steps[places[line.step]]):
            places[line.step] = len(steps)
            steps.append([])
        steps[places[line.step]].append(line)
    return steps


def await_workers(job: Job, count: int) -> list[psutil.Process]:
    """Until that many have taken a few steps together."""

    def steady() -> list[Line] | None:
        whole = [lines for lines in by_step(job.lines(since)) if len(lines) == count]
        return whole[-1] if len(whole) >= _STEADY_STEPS else None

    since = time.time()
    return [psutil.Process(line.pid) for line in wait_until(steady, f"{count} workers", 600, every=1)]


def time_steps(job: Job, workers: list[psutil.Process], seconds: float) -> dict[str, float]:
    def cpu_seconds() -> np.ndarray:
        return np.array([job.cpu_seconds(), statistics.fmean(sum(w.cpu_times()[:2]) for w in workers)])

    began, before = time.time(), cpu_seconds()
    time.sleep(seconds)
    driver_load, worker_load = (cpu_seconds() - before) / (time.time() - began)
    gaps = 1000 * np.diff([line.time for line in job.lines(began) if line.pid == workers[0].pid])
    return {
        "ms a step": gaps.mean(),
        "Median": np.median(gaps),
        "A worker's CPU, ms a step": worker_load * gaps.mean(),
        "The driver's, ms a second": 1000 * driver_load,
    }


def time_kill(job: Job, victim: psutil.Process) -> dict[str, float]:
    """A step counts as finished when the last survivor has finished it."""
    survivors = len(by_step(job.lines())[-2]) - 1
    victim.kill()
    killed = time.time()
    reached = max(line.step for line in job.lines())

    def first_step(after: int) -> list[Line] | None:
        steps = by_step([line for line in job.lines() if line.began > killed + _SETTLE and line.step > after])
        return next((lines for lines in steps if len(lines) >= survivors), None)

    new = wait_until(lambda: first_step(after=reached), "the lost steps to be made up", 300, every=1)
    first = first_step(after=0)
    return {
        "Seconds until the next step begins": max(line.began for line in first) - killed,
        "Until it has finished": max(line.time for line in first) - killed,
        "Steps replayed": reached + 1 - first[0].step,
        "Until a new step has finished": max(line.time for line in new) - killed,
    }


_SETTLE = 0.0


def measure(scratch: Path, work: str, count: int, seconds: float, kills: int) -> tuple[dict, dict]:
    options = {"workers": count, "rows": ROWS_PER_WORKER, "seconds": DEVICE_SECONDS}
    with Job(scratch, work, "sleeping_device", env={"RAYTRAINER_SHARED_MEMORY": "0"}, **options) as job:
        workers = await_workers(job, count)
        steps, losses = time_steps(job, workers, seconds), defaultdict[str, list[Any]](list)
        for kill in range(kills):
            if kill:
                workers = await_workers(job, count)
            for name, value in time_kill(job, workers[kill]).items():
                losses[name].append(value)
        return steps, {name: spread(values) for name, values in losses.items()}
