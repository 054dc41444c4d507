"""How long a checkpoint stalls training, beside `torch.save`."""

import itertools
import os
import statistics
import time
from pathlib import Path

import torch
from contenders import workload
from harness import Job, scratch_folder
from report import Report, spread

import raytrainer as rt

STEPS_APART = {"18M MLP": 20, "77M MLP": 10}
"""Enough for each checkpoint to be written before the next is due."""


def blocking_saves(scratch: Path, work: str, count: int) -> list[float]:
    model = workload.WORKS[work].model()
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


def checkpoint_costs(scratch: Path, work: str, optimize: str, count: int) -> dict[str, object]:
    apart = STEPS_APART[work]
    with Job(scratch, work, "noting_waits", optimize=optimize, checkpoint_every=apart) as job:
        job.await_step((count + 1) * apart)
        lines, waits = job.lines(), read_waits(job.folder)
    began = {line.step: line.began for line in sorted(lines, key=lambda line: line.began)}
    ended = {line.step: line.time for line in sorted(lines)}
    saves = range(apart, count * apart + 1, apart)
    usual = statistics.median(ended[step] - began[step] for step in ended)
    waited = [max(seconds for at, seconds in waits if ended[s] < at < ended[s + 1]) for s in saves]
    stalls = [began[s + 1] - ended[s] + seconds for s, seconds in zip(saves, waited, strict=True)]
    blocking = blocking_saves(scratch, work, count)
    return {
        "Stall": spread(1000 * stall for stall in stalls),
        "Of it, the update waits": spread(1000 * seconds for seconds in waited),
        "torch.save": spread(1000 * seconds for seconds in blocking),
        "Stall over torch.save": statistics.median(stalls) / statistics.median(blocking),
        "Lost by the next step's end": spread(1000 * (ended[s + 1] - ended[s] - usual) for s in saves),
        "Lost in all": spread(1000 * (ended[s + apart] - ended[s] - apart * usual) for s in saves),
    }


def read_waits(folder: Path) -> list[tuple[float, ...]]:
    """When each wait for a deferred copy began, and how long it took."""
    return [tuple(map(float, line.split())) for line in (folder / "waits").read_text().splitlines()]


def main(saves: int = 3, works: tuple[str, ...] = tuple(STEPS_APART)) -> None:
    """Times checkpoints.

    Args:
        saves: How many checkpoints to time for each model and mode.
        works: The models.
    """
    rows = {}
    for work, mode in itertools.product(works, ("sharded", "main")):
        with scratch_folder() as scratch:
            rows[f"{work}, {mode}"] = checkpoint_costs(scratch, work, mode, saves)
    Report("stall").table("ms a checkpoint", rows)


if __name__ == "__main__":
    rt.launch(main)
