"""Three workers, one of them three times as slow. It is a simulation: sleep stands in for the device."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from harness import Job, check_same_loss, scratch_folder
from report import Report

import raytrainer as rt

WORK = "0.1M MLP"
SLOWDOWNS = (1, 1, 3)
CONTENDERS: dict[str, dict[str, Any]] = {
    "DDP": {"ddp": True},
    "balance=False": {"balance": False},
    "balance=True": {"balance": True},
    "balance=True, main": {"balance": True, "optimize": "main"},
    "bitwise": {"bitwise": True},
    "fully sharded": {"optimize": "fully_sharded"},
}
FIRST_TIMED_STEP = 22


def measure(scratch: Path, steps: int, ideal: float, **options: Any) -> dict[str, Any]:
    last = FIRST_TIMED_STEP + steps
    with Job(scratch, WORK, "unequal_workers", **options) as job:
        job.await_step(last + 1)
        ends = {line.step: line.time for line in job.lines()}
        seconds = (ends[last] - ends[FIRST_TIMED_STEP]) / steps
        named = re.findall(r"holds the others up: it takes ([\d.]+) times", job.output)
        return {
            "ms a step": 1000 * seconds,
            "Share of the ideal speed": ideal / seconds,
            "Slowdown reported": ", ".join(named),
            "Loss": job.loss_over(range(FIRST_TIMED_STEP, last + 1)),
        }


def main(
    micro_batches: int = 24, milliseconds: float = 30, steps: int = 15, only: tuple[str, ...] = ()
) -> None:
    """Times each contender after its first 22 steps, by which the shares have settled.

    Args:
        micro_batches: How many a step has. DDP needs a multiple of 3.
        milliseconds: A fast worker's sleep in each micro-batch.
        steps: How many steps to time.
        only: The contenders to run. Unset: all.
    """
    seconds = milliseconds / 1000 * np.array(SLOWDOWNS)
    # The ideal has nothing but the sleep, and divides the work as finely as it likes.
    ideal = float(micro_batches / (1 / seconds).sum())
    options = {"seconds": seconds.tolist(), "micro_batches": micro_batches}
    with scratch_folder() as scratch:
        rows = {
            name: measure(scratch, steps, ideal, **options, **CONTENDERS[name]) for name in only or CONTENDERS
        }
    check_same_loss({name: row["Loss"] for name, row in rows.items()}, tolerance=1e-4)
    Report("unequal").table(f"Sleep as the device, {micro_batches} micro-batches a step", rows)


if __name__ == "__main__":
    rt.launch(main)
