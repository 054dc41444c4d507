"""Each worker's peak memory beside DDP's and ZeRO's, and a checkpoint's stall beside `torch.save`."""

import os
import statistics
import time
from pathlib import Path

import torch
from contenders import workload
from harness import Contender, Job, peak_mib, scratch_folder
from report import Report, spread

import raytrainer as rt

WORK = "18M MLP"
CONTENDERS: dict[str, Contender] = {
    "DDP, tuned": {"script": "plain_torch", "kind": "ddp"},
    "ZeRO, tuned": {"script": "plain_torch", "kind": "zero"},
    "sharded, no snapshots": {"script": "ours", "snapshots": False},
    "sharded": {"script": "ours"},
    "main, no snapshots": {"script": "ours", "optimize": "main", "snapshots": False},
    "main": {"script": "ours", "optimize": "main"},
    "DDP with next to no model": {"script": "plain_torch", "kind": "ddp", "work": "50 small tensors"},
    "raytrainer with next to no model": {"script": "ours", "work": "50 small tensors"},
}
STEPS_APART = 20


def peaks(scratch: Path, contender: Contender, workers: int) -> str:
    """Over an epoch of 50 steps, with its snapshots and its checkpoint, on data so small that it hardly counts."""
    file = workload.write_rows(scratch / "few.parquet", *workload.clusters(32 * workers * 50))
    with Job(scratch, file=file, workers=workers, **{"work": WORK} | contender) as job:
        job.await_step(52)
        sizes = sorted(map(peak_mib, {line.pid for line in job.lines()}), reverse=True)
    return ", ".join(f"{size:.0f}" for size in sizes)


def blocking_saves(scratch: Path, count: int) -> list[float]:
    model = workload.WORKS[WORK].model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, workload.PIXELS)).sum().backward()
    optimizer.step()
    seconds, file = [], scratch / "state.pt"
    os.sync()  # pages that are still to be written would slow it, as would its own earlier files
    for _ in range(count):
        began = time.perf_counter()
        torch.save((model.state_dict(), optimizer.state_dict()), file)
        seconds.append(time.perf_counter() - began)
        file.unlink()
    return seconds


def checkpoint_costs(scratch: Path, optimize: str, count: int) -> dict[str, object]:
    with Job(scratch, WORK, "ours", optimize=optimize, checkpoint_every=STEPS_APART) as job:
        job.await_step((count + 1) * STEPS_APART + 1)
        lines = {line.step: line for line in job.lines()}
    saves = range(STEPS_APART, count * STEPS_APART + 1, STEPS_APART)
    usual = statistics.median(line.time - line.began for line in lines.values())
    stalls = [lines[step + 1].began - lines[step].time for step in saves]
    blocking = blocking_saves(scratch, count)
    return {
        "Stall": spread(1000 * stall for stall in stalls),
        "torch.save": spread(1000 * seconds for seconds in blocking),
        "Stall over torch.save": statistics.median(stalls) / statistics.median(blocking),
        "Lost in all": spread(
            1000 * (lines[s + STEPS_APART].time - lines[s].time - STEPS_APART * usual) for s in saves
        ),
    }


def main(workers: tuple[int, ...] = (2,), saves: int = 3) -> None:
    """Times checkpoints and measures peak memory. Needs Linux.

    Args:
        workers: The group sizes at which to measure memory.
        saves: How many checkpoints to time in each mode.
    """
    report = Report("memory")
    with scratch_folder() as scratch:
        report.table(
            "ms a checkpoint", {mode: checkpoint_costs(scratch, mode, saves) for mode in ("sharded", "main")}
        )
        rows = {
            name: {f"{count} workers": peaks(scratch, contender, count) for count in workers}
            for name, contender in CONTENDERS.items()
        }
        report.table("Peak MiB of each worker", rows)


if __name__ == "__main__":
    rt.launch(main)
