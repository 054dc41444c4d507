"""Time recovery beside Ray Train's elastic TorchTrainer: same model, same materialized data, same faults.

Each contender gets a fresh cluster of a head and two one-CPU nodes, with Ray's default health checks.
Every worker writes a line for each step that it finishes, and all times are read from those lines.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import raytrainer as rt
from support.nodes import Nodes
from support.processes import Child, wait_until

CONTENDERS = Path(__file__).with_name("recovery_jobs.py")
STEADY_SECONDS = 8


class Line(NamedTuple):
    time: float
    pid: int
    step: int


class StepLog:
    def __init__(self, file: Path) -> None:
        self._stream, self._lines = file.open(), list[Line]()

    def since(self, moment: float) -> list[Line]:
        self._lines += [
            Line(float(t), int(pid), int(step)) for t, pid, step in map(str.split, self._stream.readlines())
        ]
        return [line for line in self._lines if line.time > moment]

    def await_workers(self, count: int) -> list[psutil.Process]:
        """Until that many have trained side by side for a while."""

        def steady() -> set[int] | None:
            time.sleep(0.5)
            now = time.time()
            pids = [
                {line.pid for line in self.since(now - age) if line.time < now - age + 2}
                for age in (2, STEADY_SECONDS)
            ]
            alive = all(map(psutil.pid_exists, pids[0]))
            return pids[0] if len(pids[0]) == count and pids[0] == pids[1] and alive else None

        return [psutil.Process(pid) for pid in sorted(wait_until(steady, f"{count} workers", 300))]

    def time_loss(self, strike: Callable[[], object]) -> tuple[float, float]:
        """Seconds from the strike to the next finished step, and to the first step that is new."""
        strike()
        struck = time.time()
        time.sleep(0.05)  # a step whose exchange was over may still finish
        settled, reached = time.time(), max(line.step for line in self.since(0))

        def first_new() -> Line | None:
            time.sleep(0.5)
            return next((line for line in self.since(settled) if line.step > reached + 1), None)

        new = wait_until(first_new, "the lost steps to be made up", 300)
        return self.since(settled)[0].time - struck, new.time - struck

    def time_pause(self, change: Callable[[], object], workers: int) -> float:
        """The longest gap between finished steps while the group changes size."""
        began = time.time()
        change()
        self.await_workers(workers)
        times = [line.time for line in self.since(began)]
        return max(later - earlier for earlier, later in pairwise(times))


def measure(contender: str, width: int, kills: int) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        Nodes(patch) as nodes,
    ):
        for node in [nodes.add(), nodes.add()]:
            node.wait_for("Ray runtime started")
        (steps := Path(folder, "steps")).touch()
        log, figures = StepLog(steps), {}
        with Child(
            [sys.executable, CONTENDERS, contender, str(width), folder],
            Path(tempfile.gettempdir(), f"{contender}.log"),
        ):
            losses = [log.time_loss(log.await_workers(2)[kill % 2].kill) for kill in range(kills)]
            next_steps, made_up = zip(*losses, strict=True)
            figures["Worker killed: to the next finished step"] = statistics.median(next_steps)
            figures["Worker killed: until the lost steps are made up"] = statistics.median(made_up)
            node = nodes.holding(log.await_workers(2)[0])
            figures["Node killed: to the next finished step"] = log.time_loss(
                lambda: node.send_all(signal.SIGKILL)
            )[0]
            node.kill()
            if contender == "raytrainer":
                (oldest,) = log.await_workers(1)
                figures["Pause for a grow"] = log.time_pause(nodes.add, workers=2)
                figures["Pause for a drain"] = log.time_pause(
                    nodes.holding(oldest).process.terminate, workers=1
                )
    return figures


def main(width: int = 768, kills: int = 3, peer: bool = True) -> None:
    """The default width makes an MLP of 3M parameters, and 2048 one of 18M."""
    os.environ.setdefault("RAY_TMPDIR", "/tmp")
    ours = measure("raytrainer", width, kills)
    theirs = measure("ray_train", width, kills) if peer else {}
    print("| Seconds | raytrainer | Ray Train | Ratio |\n|---|---|---|---|")
    for name, seconds in ours.items():
        beside = f"{theirs[name]:.1f} | 1/{theirs[name] / seconds:.0f}" if name in theirs else " | "
        print(f"| {name} | {seconds:.2f} | {beside} |")


if __name__ == "__main__":
    rt.launch(main)
