"""Bytes a parameter, summed over 4 CPU workers with AdamW over TCP, beside DDP, ZeRO and FSDP2.

Each figure is the slope of the workers' peak resident memory between two model sizes, which leaves out what a
process needs anyway. Our runs save every 4 steps. The peers never save, which favours them.
"""

import shutil
from pathlib import Path

from contenders import workload
from harness import Contender, Job, peak_mib, scratch_folder
from report import Report

import raytrainer as rt

WORKERS, STEPS = 4, 10
SMALL, LARGE = "27M MLP", "77M MLP"
OURS: Contender = {"script": "ours", "checkpoint_every": 4, "env": {"RAYTRAINER_SHARED_MEMORY": "0"}}
FSDP2: Contender = {"script": "plain_torch", "kind": "fsdp", "tuned": False}
CONTENDERS: dict[str, Contender] = {
    "sharded, no snapshots": OURS | {"snapshots": False},
    "the same, 2 micro-batches a worker": OURS | {"snapshots": False, "micro_batches": 2 * WORKERS},
    "sharded": OURS,
    "main, no snapshots": OURS | {"optimize": "main", "snapshots": False},
    "DDP, tuned": {"script": "plain_torch", "kind": "ddp"},
    "ZeRO, tuned": {"script": "plain_torch", "kind": "zero"},
    "FSDP2": FSDP2,
    # By default, glibc keeps most of the buffers that FSDP2 frees.
    "FSDP2, with freed memory unmapped": FSDP2 | {"env": {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}},
}


def peak_bytes(scratch: Path, contender: Contender, work: str) -> float:
    file = workload.write_rows(scratch / "few.parquet", *workload.clusters(32 * WORKERS * 2 * STEPS))
    with Job(scratch, work, file=file, workers=WORKERS, **contender) as job:
        job.await_step(STEPS)
        peak = 2**20 * sum(map(peak_mib, {line.pid for line in job.lines()}))
    shutil.rmtree(job.folder)  # Its checkpoints are large.
    return peak


def main(only: tuple[str, ...] = tuple(CONTENDERS)) -> None:
    """Measures memory. Needs Linux, and 10 GB.

    Args:
        only: The contenders to run.
    """
    small, large = (
        sum(p.numel() for p in workload.WORKS[each].model().parameters()) for each in (SMALL, LARGE)
    )
    rows = {}
    with scratch_folder() as scratch:
        for name in only:
            low, high = (peak_bytes(scratch, CONTENDERS[name], work) for work in (SMALL, LARGE))
            rows[name] = {
                "Bytes a parameter": (high - low) / (large - small),
                f"MiB for the {SMALL}": low / 2**20,
                f"MiB for the {LARGE}": high / 2**20,
            }
    Report("memory").table(f"Peak over {WORKERS} workers", rows)


if __name__ == "__main__":
    rt.launch(main)
