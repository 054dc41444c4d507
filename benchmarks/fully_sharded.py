"""Fully sharded training beside FSDP2: memory, the time of a step, and the time that a kill costs.

A decoder of 100M parameters trains with fused AdamW on 4 CPU workers over TCP. Both sides have the same
allocator settings, and both release a block's weights after its forward pass.
"""

import os
import shutil
import signal
import time
from pathlib import Path
from typing import Literal

from contenders import workload
from harness import Contender, Job, check_same_loss, peak_mib, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt
from support.processes import wait_until

WORK, TINY, WORKERS = "100M decoder", "tiny decoder", 4
OURS: Contender = {"script": "ours", "optimize": "fully_sharded"}
FSDP2: Contender = {"script": "plain_torch", "kind": "fsdp, resharding"}
# What glibc does with freed memory. The first is our default in this mode, and the second in the others.
ALLOCATORS = {
    "unmapped": {"MALLOC_MMAP_THRESHOLD_": 128 << 10},
    "kept": {
        "MALLOC_MMAP_THRESHOLD_": 32 << 20,
        "MALLOC_TRIM_THRESHOLD_": 1 << 30,
        "MALLOC_TOP_PAD_": 64 << 20,
    },
}


def peak_bytes(scratch: Path, contender: Contender, work: str) -> float:
    with Job(scratch, work, workers=WORKERS, **contender) as job:
        job.await_step(7)
        peak = 2**20 * sum(map(peak_mib, {line.pid for line in job.lines()}))
    shutil.rmtree(job.folder)  # Its checkpoints are large.
    return peak


def memory(scratch: Path) -> dict[str, dict[str, float]]:
    """The workers' peak resident memory, less that with a tiny model. Our runs save every 3 steps."""
    parameters = sum(each.numel() for each in workload.WORKS[WORK].model().parameters())
    rows = {}
    for name, contender in {
        "raytrainer": OURS | {"snapshots": False, "checkpoint_every": 3},
        "FSDP2": FSDP2,
    }.items():
        idle, peak = (peak_bytes(scratch, contender, work) for work in (TINY, WORK))
        rows[name] = {"Bytes a parameter": (peak - idle) / parameters, "MiB": peak / 2**20}
    return rows


def speed(scratch: Path, repeats: int) -> dict[str, dict[str, object]]:
    rows = {}
    for accumulate in (1, 4):
        options = {"work": WORK, "workers": WORKERS, "accumulate": accumulate, "head_start": 3}
        contenders = {"raytrainer": OURS | options | {"snapshots": False}, "FSDP2": FSDP2 | options}
        timings = take_turns(scratch, contenders, repeats, turn_seconds=5.0 * accumulate)
        check_same_loss({name: timing.loss for name, timing in timings.items()}, 0.005)
        ours, theirs = (timing.milliseconds for timing in timings.values())
        rows[str(accumulate)] = {
            "raytrainer, ms": spread(ours),
            "FSDP2, ms": spread(theirs),
            "Our speed over FSDP2's": ratios(theirs, ours),
        }
    return rows


def seconds_after_a_kill(scratch: Path, contender: Contender) -> tuple[float, float]:
    """Until the next step begins, and until it ends."""
    with Job(scratch, WORK, workers=WORKERS, **contender) as job:
        job.await_step(5, every=0.05)
        time.sleep(0.3)  # The step under way has begun on every worker by now.
        os.kill(job.lines()[-1].pid, signal.SIGKILL)
        killed = time.time()
        first, *_ = wait_until(lambda: [line for line in job.lines() if line.began > killed], "a step", 300)
    shutil.rmtree(job.folder)
    return first.began - killed, first.time - killed


def recovery(scratch: Path, repeats: int) -> dict[str, dict[str, object]]:
    contenders = [OURS | {"min_workers": WORKERS - 1}, {"script": "torchrun_fsdp"}]
    ours, theirs = (
        zip(*[seconds_after_a_kill(scratch, each) for _ in range(repeats)], strict=True)
        for each in contenders
    )
    return {
        name: {"raytrainer": spread(mine), "FSDP2": spread(other), "Ours over FSDP2's": ratios(mine, other)}
        for name, mine, other in zip(("The next step begins", "It ends"), ours, theirs, strict=True)
    }


def main(
    part: Literal["memory", "speed", "recovery"] = "memory",
    allocator: Literal["unmapped", "kept"] = "unmapped",
    repeats: int = 3,
) -> None:
    """Compares fully sharded training with FSDP2. Needs Linux, and 12 GB.

    Args:
        part: What to measure.
        allocator: What glibc does with freed memory, on both sides.
    """
    os.environ.update(
        {name: str(value) for name, value in ALLOCATORS[allocator].items()}, RAYTRAINER_SHARED_MEMORY="0"
    )
    report = Report(f"fully_sharded_{part}_{allocator}")
    with scratch_folder() as scratch:
        if part == "memory":
            report.table(f"Peak over {WORKERS} workers", memory(scratch))
        elif part == "speed":
            report.table("Micro-batches a worker", speed(scratch, repeats))
        else:
            report.table("Seconds from a kill", recovery(scratch, repeats))


if __name__ == "__main__":
    rt.launch(main)
