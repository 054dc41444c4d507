"""A step's time, and the driver's load and memory, with more steps, parameters or tensors."""

from harness import Contender, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt


def pairs(head_start: int) -> list[dict[str, Contender]]:
    return [
        {
            "0.1M MLP, early": {"work": "0.1M MLP"},
            "0.1M MLP, late": {"work": "0.1M MLP", "head_start": head_start},
        },
        {work: {"work": work} for work in ("2.4M in 12 tensors", "24M in 12 tensors")},
        {work: {"work": work} for work in ("50 small tensors", "500 small tensors")},
    ]


def main(head_start: int = 10_000, repeats: int = 2) -> None:
    """Times small runs beside larger ones.

    Args:
        head_start: The steps that the late run takes before it is timed.
    """
    rows = {}
    with scratch_folder() as scratch:
        for pair in pairs(head_start):
            timings = take_turns(
                scratch, {name: each | {"script": "ours"} for name, each in pair.items()}, repeats
            )
            smaller = next(iter(timings.values()))
            for name, timing in timings.items():
                rows[name] = {
                    "Last step": timing.last_step,
                    "ms a step": spread(timing.milliseconds),
                    "Over the row above": None
                    if timing is smaller
                    else ratios(timing.milliseconds, smaller.milliseconds),
                    "Driver's share of a core": f"{timing.driver_load:.1%}",
                    "Driver's MiB": timing.driver_bytes / 2**20,
                }
    Report("growth").table("Work", rows)


if __name__ == "__main__":
    rt.launch(main)
