"""How long a checkpoint stalls training, beside `torch.save`."""

import os
import statistics
import time
from pathlib import Path

import torch
from contenders import workload
from harness import Job, scratch_folder
from report import Report, spread

import raytrainer as rt

WORK = "18M MLP"
STEPS_APART = 20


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


def main(saves: int = 3) -> None:
    """Times checkpoints.

    Args:
        saves: How many checkpoints to time in each mode.
    """
    with scratch_folder() as scratch:
        rows = {mode: checkpoint_costs(scratch, mode, saves) for mode in ("sharded", "main")}
    Report("stall").table("ms a checkpoint", rows)


if __name__ == "__main__":
    rt.launch(main)
