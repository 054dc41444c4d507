"""A step's time, and the driver's load and memory, at ten times the steps, the parameters or the tensors."""

from harness import Contender, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

PAIRS: list[dict[str, Contender]] = [
    {
        "0.1M MLP, early": {"work": "0.1M MLP"},
        "0.1M MLP, late": {"work": "0.1M MLP", "head_start": 45_000},
    },
    {work: {"work": work} for work in ("2.4M in 12 tensors", "24M in 12 tensors")},
    {work: {"work": work} for work in ("50 small tensors", "500 small tensors")},
]


def main(repeats: int = 2) -> None:
    rows = {}
    with scratch_folder() as scratch:
        for pair in PAIRS:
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
