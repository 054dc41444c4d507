"""How long a killed worker pauses a large model and a compiled one, beside another checkout of raytrainer.

The pause runs from the kill to the start of the next step. "In all" adds what that step takes longer than the
following ones, as for compiling or for new memory pages. The workers talk over TCP, as between machines.
"""

import shutil
import statistics
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import psutil
from harness import Job, Line, scratch_folder
from report import Report, spread

import raytrainer as rt
from support.processes import wait_until

STEPS_BETWEEN_KILLS = 4
SETTLE_SECONDS = 2


def await_steady(job: Job, workers: int) -> None:
    """Wait until that many workers have trained together for long enough to have a snapshot."""
    since = time.time()

    def is_steady() -> bool:
        lines = job.lines(since)
        together = [line for line in lines if Counter(each.step for each in lines)[line.step] == workers]
        return (
            len(together) > workers * STEPS_BETWEEN_KILLS
            and together[-1].time - together[0].time > SETTLE_SECONDS
        )

    wait_until(is_steady, f"{workers} workers", 600, every=0.5)


def time_kill(job: Job, workers: int) -> tuple[float, float]:
    await_steady(job, workers)
    pids = sorted({line.pid for line in job.lines()[-2 * workers :]})
    psutil.Process(pids[-1]).kill()
    killed = time.time()

    def next_steps() -> list[Line] | None:
        lines = [line for line in job.lines(killed) if line.pid == pids[0] and line.began > killed]
        return lines[:4] if len(lines) >= 4 else None

    first, *later = wait_until(next_steps, "steps after the kill", 600, every=0.5)
    usual = statistics.median(line.time - line.began for line in later)
    return first.began - killed, first.time - killed - usual


def pauses(scratch: Path, work: str, checkout: Path, workers: int, kills: int) -> dict[str, list[float]]:
    options = {"workers": workers, "min_workers": 1, "checkpoint_every": 10**9}
    env = {"PYTHONPATH": str(checkout.resolve()), "RAYTRAINER_SHARED_MEMORY": "0"}
    # Ray's workers import from the driver's working directory first.
    with chdir(checkout), Job(scratch, work, "ours", env=env, **options) as job:
        seconds = [time_kill(job, workers) for _ in range(kills)]
    shutil.rmtree(job.folder)
    return {"pause": [pause for pause, _ in seconds], "in all": [total for _, total in seconds]}


def main(
    other: Path | None = None,
    works: tuple[str, ...] = ("100M GPT-2", "100M GPT-2, compiled"),
    workers: int = 2,
    kills: int = 2,
) -> None:
    """Times the pause after a kill.

    Args:
        other: A checkout to compare with, such as one from `git worktree add`.
    """
    rows: dict[str, dict[str, object]] = {}
    with scratch_folder() as scratch:
        for work in works:
            ours = pauses(scratch, work, Path(__file__).parents[1], workers, kills)
            theirs = pauses(scratch, work, other, workers, kills) if other else {}
            for kind, seconds in ours.items():
                row = rows[f"{work}, {kind}"] = {"This checkout": spread(seconds)}
                if theirs:
                    ratio = statistics.median(seconds) / statistics.median(theirs[kind])
                    row |= {"The other": spread(theirs[kind]), "Ratio": ratio}
    Report("pause").table("Seconds", rows)


if __name__ == "__main__":
    rt.launch(main)
