"""One worker beside a bare torch loop, on the transformer. Without --actor it needs neither Ray nor MLflow."""

from typing import Literal

from harness import Contender, check_same_loss, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

BARE = "A bare loop"


def main(device: Literal["cpu", "cuda"] = "cpu", actor: bool = False, repeats: int = 3) -> None:
    """Times one worker beside a bare torch loop.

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
