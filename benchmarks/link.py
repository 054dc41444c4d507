"""Two workers on a link so slow that a step's bytes take about as long as its arithmetic.

The link is the loopback interface of a network namespace that this script makes, behind a token bucket.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Literal

from contenders import workload
from harness import Contender, Timing, check_same_loss, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

_IN_NAMESPACE = "RAYTRAINER_BENCHMARK_NAMESPACE"
OURS: Contender = {"script": "ours", "env": {"RAYTRAINER_SHARED_MEMORY": "0"}}
PEER: Contender = {"script": "plain_torch", "keep_memory": True}
# The ratios are taken of each heat's first contender.
HEATS: dict[str, dict[str, Contender]] = {
    "best": {"raytrainer": OURS, "DDP, buckets of 1 MB": PEER | {"kind": "ddp", "bucket_mb": 1}},
    "float32": {
        "raytrainer": OURS,
        "DDP, buckets of 1 MB": PEER | {"kind": "ddp", "bucket_mb": 1},
        "DDP, buckets of 4 MB": PEER | {"kind": "ddp", "bucket_mb": 4},
        "DDP, default buckets": PEER | {"kind": "ddp"},
        "ZeRO, buckets of 1 MB": PEER | {"kind": "zero buckets", "bucket_mb": 1},
        "FSDP2": PEER | {"kind": "fsdp"},
    },
    # Only the link carries bfloat16 here. Both sides compute in float32.
    "bfloat16": {
        "raytrainer, master weights": OURS | {"bf16": True},
        "DDP, compression hook, buckets of 1 MB": PEER | {"kind": "ddp", "bucket_mb": 1, "bf16": True},
        "DDP, compression hook, buckets of 4 MB": PEER | {"kind": "ddp", "bucket_mb": 4, "bf16": True},
    },
}
WORK_TITLES = {"decoder": "6M decoder", "convnet": "3M convnet"}


def enter_own_namespace() -> None:
    """Run this script again with a network of its own, so that nothing else on the machine is slowed."""
    if not os.environ.get(_IN_NAMESPACE):
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {_IN_NAMESPACE: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def shape_link(bytes_per_second: float) -> None:
    """Both directions share the rate. The queue is long enough that no packet is dropped."""
    bucket = f"rate {round(8 * bytes_per_second)}bit burst 256kb limit 32mb"
    subprocess.run(f"tc qdisc replace dev lo root tbf {bucket}".split(), check=True)


def arithmetic_seconds(scratch: Path, work: str) -> float:
    """A step's time on two workers that don't communicate."""
    alone = PEER | {"kind": "alone", "work": work, "head_start": 2}
    return statistics.median(take_turns(scratch, {"": alone}, 3, turn_seconds=1)[""].milliseconds) / 1000


def rows_of(timings: dict[str, Timing], float32_bytes: int) -> dict[str, dict[str, object]]:
    ours = next(iter(timings.values()))
    return {
        name: {
            "ms a step": spread(timing.milliseconds),
            "Our speed over it": None if timing is ours else ratios(timing.milliseconds, ours.milliseconds),
            "Bytes over float32's": timing.loopback_bytes / float32_bytes,
            "Loss": f"{timing.loss:.4f}",
        }
        for name, timing in timings.items()
    }


def main(
    works: tuple[Literal["decoder", "convnet"], ...] = ("decoder", "convnet"),
    heats: tuple[Literal["best", "float32", "bfloat16"], ...] = ("best",),
    repeats: int = 3,
) -> None:
    """Times a step on a shaped link, and prints a table for each work and heat.

    Args:
        works: The models to train.
        heats: The sets of contenders. `best` has raytrainer and the quickest peer alone.
    """
    enter_own_namespace()
    report = Report("link")
    with scratch_folder() as scratch:
        for work in map(WORK_TITLES.__getitem__, works):
            # Each of two workers sends half of the gradients and half of the weights.
            step_bytes = 2 * sum(each.nbytes for each in workload.WORKS[work].model().parameters())
            seconds = arithmetic_seconds(scratch, work)
            shape_link(step_bytes / seconds)
            for heat in heats:
                contenders = {
                    name: each | {"work": work, "head_start": 12} for name, each in HEATS[heat].items()
                }
                timings = take_turns(scratch, contenders, repeats)
                title = (
                    f"{work}, {8e-6 * step_bytes / seconds:.0f} Mbit/s, {1000 * seconds:.0f} ms of arithmetic"
                )
                report.table(f"{title}, {heat}", rows_of(timings, step_bytes))
                check_same_loss({name: timing.loss for name, timing in timings.items()}, 0.005)


if __name__ == "__main__":
    rt.launch(main)
