"""Time recovery beside Ray Train's elastic TorchTrainer: same model, same materialized data, same faults.

Each contender gets a fresh cluster of a head and two one-CPU nodes, with Ray's default health checks.
"""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import pytest
from harness import Job, Line, check_same_loss, scratch_folder
from report import Report, spread

import raytrainer as rt
from support.nodes import Nodes
from support.processes import wait_until

STEADY_SECONDS, CHURN_SECONDS_APART = 8, 30
LOSS = "Mean loss of steps 20 to 99"
SETTLE_SECONDS = 0.05  # a step whose exchange was over may still finish


def await_workers(job: Job, count: int) -> list[psutil.Process]:
    """Until that many have trained side by side for a while."""

    def steady() -> set[int] | None:
        now = time.time()
        pids = [
            {line.pid for line in job.lines(now - age) if line.time < now - age + 2}
            for age in (2, STEADY_SECONDS)
        ]
        alive = all(map(psutil.pid_exists, pids[0]))
        return pids[0] if len(pids[0]) == count and pids[0] == pids[1] and alive else None

    return [psutil.Process(pid) for pid in sorted(wait_until(steady, f"{count} workers", 300, every=0.5))]


def furthest_step(job: Job) -> int:
    return max(line.step for line in job.lines())


def time_loss(job: Job, strike: Callable[[], object]) -> float:
    strike()
    struck = time.time()
    return wait_until(lambda: job.lines(struck + SETTLE_SECONDS), "a step", 300, every=0.5)[0].time - struck


def time_pause(job: Job, change: Callable[[], object], workers: int) -> float:
    """The longest gap between finished steps while the group changes size."""
    began = time.time()
    change()
    await_workers(job, workers)
    return max(later.time - earlier.time for earlier, later in pairwise(job.lines(began)))


def churn(job: Job, kills: int) -> dict[str, Any]:
    """Kill the worker that last finished a step, by the clock. A contender that is still down is spared."""
    await_workers(job, 2)
    first, began, losses = furthest_step(job), time.time(), []
    for kill in range(kills):
        reached = furthest_step(job)
        with suppress(psutil.NoSuchProcess):
            psutil.Process(job.lines()[-1].pid).kill()
            losses.append((time.time(), reached))
        time.sleep(began + (kill + 1) * CHURN_SECONDS_APART - time.time())

    def waits(counts: Callable[[Line, int], bool]) -> dict[str, float]:
        ends = [
            (next((line for line in job.lines(at + SETTLE_SECONDS) if counts(line, step)), None), at)
            for at, step in losses
        ]
        return spread(end.time - at if end else math.inf for end, at in ends)

    return {
        f"Useful steps, with a worker killed every {CHURN_SECONDS_APART} s": furthest_step(job) - first,
        "Worker killed: seconds to the next finished step": waits(lambda line, reached: True),
        "Worker killed: seconds until the lost steps are made up": waits(
            lambda line, step: line.step > step + 1
        ),
    }


def measure(scratch: Path, script: str, work: str, kills: int, node_faults: bool) -> dict[str, Any]:
    with pytest.MonkeyPatch.context() as patch, Nodes(patch) as nodes:
        nodes.add(), nodes.add()
        with Job(scratch, work, script, elastic=True) as job:
            figures = churn(job, kills)
            job.await_step(100)
            figures[LOSS] = job.loss_over(range(20, 100))
            if not node_faults:
                return figures
            node = nodes.holding(await_workers(job, 2)[0])
            figures["Node killed: seconds to the next finished step"] = time_loss(
                job, lambda: node.send_all(signal.SIGKILL)
            )
            node.kill()
            if script == "ours":
                (oldest,) = await_workers(job, 1)
                figures["Longest gap between steps during a grow"] = time_pause(job, nodes.add, workers=2)
                drain = nodes.holding(oldest).process.terminate
                figures["Longest gap between steps during a drain"] = time_pause(job, drain, workers=1)
    return figures


def main(work: str = "3M MLP", kills: int = 2, node_faults: bool = False, peer: bool = True) -> None:
    """Times recovery beside Ray Train's.

    Args:
        kills: How many workers to kill. Each takes 30 s for each contender.
        node_faults: Then also kill a node, add one and drain one.
        peer: Whether Ray Train runs too.
    """
    os.environ.setdefault("RAY_TMPDIR", "/tmp")
    with scratch_folder() as scratch:
        ours = measure(scratch, "ours", work, kills, node_faults)
        theirs = measure(scratch, "ray_train", work, kills, node_faults) if peer else {}
    rows = {name: {"raytrainer": value} for name, value in ours.items()}
    for name, value in theirs.items():
        mine, other = (each["median"] if isinstance(each, dict) else each for each in (ours[name], value))
        rows[name] |= {"Ray Train": value, "Ours over theirs": f"{mine / other:.3g}" if other else None}
    Report("recovery").table(work, rows)
    if peer:
        check_same_loss({"raytrainer": ours[LOSS], "Ray Train": theirs[LOSS]}, 0.05)


if __name__ == "__main__":
    rt.launch(main)
