"""A whole short run beside Ray Train: 4 epochs of a 0.1M MLP on Fashion-MNIST, from a Parquet file."""

import math
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from contenders import workload
from harness import FASHION, Job, check_same_loss, scratch_folder
from report import Report, ratios, spread

import raytrainer as rt

sys.path.append(str(Path(__file__).parents[1] / "jobs"))
import fashion_mnist

CONTENDERS = {"raytrainer": {"script": "ours", "shuffle": True}, "Ray Train": {"script": "ray_train"}}
WORK, EPOCHS, TURN_SECONDS = "0.1M MLP", 4, 0.5
LAUNCH, TRAINING = "Launch to first step", "First step to last"


def main(fashion: Path = FASHION, repeats: int = 2) -> None:
    """Times a short run beside Ray Train's.

    Args:
        fashion: Where Fashion-MNIST is, or is downloaded to.
    """
    table = fashion_mnist.load_split(fashion.expanduser(), "train")
    images = np.asarray(table["image"].combine_chunks().flatten()).reshape(len(table), -1)
    seconds = {phase: {name: list[float]() for name in CONTENDERS} for phase in (LAUNCH, TRAINING)}
    steps, losses = EPOCHS * math.ceil(len(table) / (2 * workload.WORKS[WORK].rows_per_worker)), {}
    with scratch_folder() as scratch:
        file = workload.write_rows(scratch / "fashion.parquet", images, np.asarray(table["label"], np.int64))
        for _ in range(repeats):
            with ExitStack() as stack:
                jobs = {}
                for name, contender in CONTENDERS.items():
                    jobs[name] = stack.enter_context(
                        Job(scratch, WORK, file=file, epochs=EPOCHS, **contender)
                    )
                    jobs[name].await_step(1, every=0.02)
                    jobs[name].freeze()
                while running := [job for job in jobs.values() if job.lines()[-1].step < steps]:
                    for job in running:
                        job.take_turn(TURN_SECONDS)
                for name, job in jobs.items():
                    first, last = job.awake_at([job.lines()[0].time, job.lines()[-1].time])
                    seconds[LAUNCH][name].append(first)
                    seconds[TRAINING][name].append(last - first)
                    losses[name] = job.loss_over(range(steps - steps // EPOCHS, steps))
    rows = {
        phase: {name: spread(times) for name, times in taken.items()}
        | {"Our time over theirs": ratios(*taken.values())}
        for phase, taken in seconds.items()
    }
    rows["The last epoch's loss"] = {name: f"{loss:.4f}" for name, loss in losses.items()}
    Report("short_run").table("Seconds", rows)
    check_same_loss(losses, 0.02)


if __name__ == "__main__":
    rt.launch(main)
