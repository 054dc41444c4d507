"""One worker beside a bare torch loop, on the transformer. Without --actor it needs neither Ray nor MLflow."""

import statistics
from pathlib import Path
from typing import Literal

import numpy as np
from harness import Contender, Job, check_same_loss, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

BARE = "A bare loop"
_STEPS_TO_TIME = 40  # On a GPU, the bare loop notes only every 20th step.


def seconds_a_step(scratch: Path, contender: Contender) -> float:
    with Job(scratch, **contender) as job:
        job.await_step(_STEPS_TO_TIME)
        lines = job.lines()
    return statistics.median(np.diff([line.time for line in lines]) / np.diff([line.step for line in lines]))


def main(device: Literal["cpu", "cuda"] = "cpu", actor: bool = False, repeats: int = 3) -> None:
    """Times one worker beside a bare torch loop, also with a collate that waits half as long as a step.

    Args:
        actor: Also time one Ray actor, with tracking on.
    """
    contenders: dict[str, Contender] = {
        BARE: {"script": "plain_torch", "kind": "alone", "workers": 1},
        "raytrainer, in the calling process": {"script": "ours", "workers": 0},
    }
    if actor:
        contenders["raytrainer, one actor"] = {"script": "ours", "workers": 1}
        contenders["A bare loop, with the actor's allocator settings"] = contenders[BARE] | {
            "keep_memory": True
        }
    shared = {"work": "3M transformer", "device": device}
    with scratch_folder(tracked=actor) as scratch:
        wait = seconds_a_step(scratch, contenders[BARE] | shared) / 2
        waiting = {"collate_seconds": wait, "head_start": 20}  # By then it collates ahead.
        contenders |= {
            f"{name}, with a collate that waits {1000 * wait:.0f} ms": each | waiting
            for name, each in contenders.items()
            if each["script"] == "ours"
        }
        timings = take_turns(scratch, {name: each | shared for name, each in contenders.items()}, repeats)
    rows = {
        name: {
            "ms a step": spread(timing.milliseconds),
            "Speed over the bare loop": ratios(timings[BARE].milliseconds, timing.milliseconds),
            "Loss": f"{timing.loss:.4f}",
        }
        for name, timing in timings.items()
    }
    Report(f"one_worker_{device}").table("One worker", rows)
    check_same_loss({name: timing.loss for name, timing in timings.items()}, 0.005)


if __name__ == "__main__":
    rt.launch(main)
