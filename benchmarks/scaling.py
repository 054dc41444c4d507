"""Time steps and recovery with many workers, on Ray and over TCP. Sleep stands in for the device.

All workers share this machine's cores, so what a cluster's hosts would do side by side is done here in turn.
A worker writes its line when a step's passes start, and its `began` is when the worker joined its group.
"""

import random
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from contenders import workload
from harness import Job, Line, scratch_folder
from report import Report, spread

import raytrainer as rt
from support.processes import wait_until

DEVICE_SECONDS = 0.3
STEPS, KILLS = "Steps", "A worker is killed"
USUAL, BUSIEST = "A worker's CPU, ms a step", "The busiest worker's"
DRIVER = "The driver's CPU, ms a second"

_INPUTS, _ROWS_PER_WORKER, _MAX_STEPS = 32, 8, 2000
_WARM_UP_STEPS = 16  # A run's first three snapshots come a second apart.
_MAX_SECONDS_BEFORE_KILL = 10.0


def write_rows(file: Path, workers: int) -> Path:
    """Each row holds the number of its step."""
    steps = np.arange(1, _MAX_STEPS + 1).repeat(workers * _ROWS_PER_WORKER)
    x = np.random.default_rng(0).standard_normal((len(steps), _INPUTS), np.float32)
    inputs = pa.FixedSizeListArray.from_arrays(x.ravel(), _INPUTS)
    pq.write_table(pa.table({"x": inputs, "y": x[:, : workload.CLASSES].argmax(1), "step": steps}), file)
    return file


def started_by(workers: int, lines: Iterable[Line]) -> dict[int, list[Line]]:
    """The steps that at least so many workers have started, each with the lines of its first start."""
    steps = defaultdict[int, dict[int, Line]](dict)
    for line in lines:
        steps[line.step].setdefault(line.pid, line)
    return {step: list(each.values()) for step, each in steps.items() if len(each) >= workers}


def await_workers(job: Job, count: int, steps: int) -> list[psutil.Process]:
    """Until that many have taken some steps together."""

    def steady() -> list[Line] | None:
        started = started_by(count, job.lines(since))
        return started[max(started)] if len(started) >= steps else None

    since = time.time()
    return [psutil.Process(line.pid) for line in wait_until(steady, f"{count} workers", 600, every=1)]


def time_steps(job: Job, workers: list[psutil.Process], seconds: float) -> dict[str, Any]:
    def cpu_seconds() -> np.ndarray:
        return np.array([job.cpu_seconds(), *(sum(worker.cpu_times()[:2]) for worker in workers)])

    began, before = time.time(), cpu_seconds()
    time.sleep(seconds)
    driver_load, *loads = (cpu_seconds() - before) / (time.time() - began)
    gaps = 1000 * np.diff([last_of(lines) for lines in started_by(len(workers), job.lines(began)).values()])
    return {
        "ms a step": spread(gaps),
        "Over all": gaps.mean(),
        USUAL: np.median(loads) * gaps.mean(),
        BUSIEST: max(loads) * gaps.mean(),
        DRIVER: 1000 * driver_load,
    }


def time_kill(job: Job, victim: psutil.Process, survivors: int) -> dict[str, float]:
    """A step counts as finished once every survivor has started the next."""
    victim.kill()
    killed, interrupted = time.time(), job.lines()[-1].step

    def caught_up() -> dict[int, list[Line]] | None:
        started = started_by(survivors, [line for line in job.lines(killed) if line.began > killed])
        return started if len(started) > 1 and max(started) > interrupted else None

    started = wait_until(caught_up, "the lost steps to be made up", 300, every=2)
    first = min(started)
    return {
        "Seconds until the next step starts": last_of(started[first]) - killed,
        "Until it has finished": last_of(started[first + 1]) - killed,
        "Finished steps that are replayed": max(0, interrupted - first),
        "Seconds until a new step has finished": last_of(started[max(first, interrupted) + 1]) - killed,
    }


def last_of(lines: Iterable[Line]) -> float:
    return max(line.time for line in lines)


def measure(scratch: Path, count: int, width: int, seconds: float, kills: int) -> list[dict[str, Any]]:
    file, draw = write_rows(scratch / f"{count}.parquet", count), random.Random(count)
    options = {"workers": count, "rows": _ROWS_PER_WORKER, "inputs": _INPUTS, "width": width}
    over_tcp = {"RAYTRAINER_SHARED_MEMORY": "0"}
    with Job(scratch, "", "sleeping_device", file, over_tcp, seconds=DEVICE_SECONDS, **options) as job:
        workers = await_workers(job, count, _WARM_UP_STEPS)
        steps, losses = time_steps(job, workers, seconds), []
        for kill in range(kills):
            if kill:  # A regrouping ends in a snapshot, so a kill right after it would lose too few steps.
                workers = await_workers(job, count, steps=1)
                time.sleep(draw.uniform(0, _MAX_SECONDS_BEFORE_KILL))
            losses.append(time_kill(job, draw.choice(workers), count - 1))
    return [steps, {name: spread(each[name] for each in losses) for name in (losses[0] if losses else ())}]


def main(sizes: tuple[int, ...] = (4, 8, 16), width: int = 256, seconds: float = 20, kills: int = 1) -> None:
    """Times steps and kills at several numbers of workers.

    Args:
        sizes: The numbers of workers. Each worker takes about 0.4 GB of memory.
        width: The model's hidden units. It has 43 parameters for each.
        seconds: How long the steps are timed at each size.
        kills: How many workers to kill at each size, one at a time.
    """
    steps, losses = {}, {}
    with scratch_folder() as scratch:
        for count in sizes:
            steps[str(count)], losses[str(count)] = measure(scratch, count, width, seconds, kills)
    for row in steps.values():
        row[f"Step rate over that of {sizes[0]}"] = (
            f"{steps[str(sizes[0])]['Over all'] / row['Over all']:.1%}"
        )
    report = Report("scaling")
    report.table(STEPS, steps)
    if kills:
        report.table(KILLS, losses)


if __name__ == "__main__":
    rt.launch(main)
