"""A whole short run beside Ray Train: 4 epochs of a 0.1M MLP on Fashion-MNIST, from a Parquet file."""

import sys
from pathlib import Path

import numpy as np
from contenders import workload
from harness import Job, check_same_loss, scratch_folder
from report import Report, ratios, spread

import raytrainer as rt

sys.path.append(str(Path(__file__).parents[1] / "jobs"))
import fashion_mnist

CONTENDERS = {"raytrainer": {"script": "ours", "shuffle": True}, "Ray Train": {"script": "ray_train"}}
LAUNCH, TRAINING = "Launch to first step", "First step to last"


def main(fashion: Path = Path("~/.raytrainer/data/fashion-mnist"), repeats: int = 3) -> None:
    """Args:
    fashion: Where Fashion-MNIST is, or is downloaded to.
    """
    table = fashion_mnist.load_split(fashion.expanduser(), "train")
    images = np.asarray(table["image"].combine_chunks().flatten()).reshape(len(table), -1)
    seconds = {phase: {name: list[float]() for name in CONTENDERS} for phase in (LAUNCH, TRAINING)}
    losses = {}
    with scratch_folder() as scratch:
        file = workload.write_rows(scratch / "fashion.parquet", images, np.asarray(table["label"], np.int64))
        for _ in range(repeats):
            for name, contender in CONTENDERS.items():
                with Job(scratch, "0.1M MLP", file=file, epochs=4, **contender) as job:
                    job.process.wait()
                    first, *_, last = job.lines()
                    seconds[LAUNCH][name].append(first.time - job.launched)
                    seconds[TRAINING][name].append(last.time - first.time)
                    losses[name] = job.loss_over(range(last.step * 3 // 4, last.step))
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
