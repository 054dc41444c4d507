"""The time of a step in `rt.fit` beside torch's and Ray's own ways, on 2 workers of one thread."""

import itertools
import statistics
from typing import Literal

from harness import Contender, Timing, check_same_loss, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

SHARDED, LIMIT, RAY_TRAIN = "raytrainer, sharded", "No communication", "Ray Train"
OVER_TCP = "raytrainer, sharded, over TCP"
BEST_DDP = "DDP, tuned, with our allocator settings"
FOUR, BITWISE = "raytrainer, 4 micro-batches", "raytrainer, 4 micro-batches, bitwise"
# What each ratio is taken of, where that heat has it.
YARDSTICKS = {
    "Sharded's speed over it": SHARDED,
    "Main's": "raytrainer, main",
    "Our speed over it, on TCP": OVER_TCP,
    "Bitwise's": BITWISE,
}
OURS: Contender = {"script": "ours"}
PEER: Contender = {"script": "plain_torch", "keep_memory": True}
# All at once would not fit into memory.
HEATS: dict[str, dict[str, Contender]] = {
    "beside DDP": {
        SHARDED: OURS,
        "DDP, tuned": PEER | {"kind": "ddp", "keep_memory": False},
        "raytrainer, main": OURS | {"optimize": "main"},
        BEST_DDP: PEER | {"kind": "ddp"},
        OVER_TCP: OURS | {"env": {"RAYTRAINER_SHARED_MEMORY": "0"}},
        LIMIT: PEER | {"kind": "alone"},
    },
    "beside the others": {
        SHARDED: OURS,
        "ZeRO, tuned": PEER | {"kind": "zero"},
        "ZeRO, tuned, with parameter buckets": PEER | {"kind": "zero buckets"},
        "FSDP2": PEER | {"kind": "fsdp"},
        "DDP, defaults": PEER | {"kind": "ddp", "tuned": False, "keep_memory": False},
        RAY_TRAIN: {"script": "ray_train"},
    },
    "in bitwise mode": {
        FOUR: OURS | {"micro_batches": 4},
        BITWISE: OURS | {"micro_batches": 4, "bitwise": True},
    },
}
HEATS["beside the best-tuned DDP"] = {name: HEATS["beside DDP"][name] for name in (SHARDED, BEST_DDP)}
HEATS["over TCP"] = {
    OVER_TCP: HEATS["beside DDP"][OVER_TCP],
    BEST_DDP: HEATS["beside DDP"][BEST_DDP],
}
# By their names on the command line.
WORK_TITLES = {"mlp": "18M MLP", "transformer": "3M transformer", "small": "500 small tensors"}
HEAT_TITLES = {
    "best-ddp": "beside the best-tuned DDP",
    "ddp": "beside DDP",
    "tcp": "over TCP",
    "others": "beside the others",
    "bitwise": "in bitwise mode",
}


def row_of(name: str, timings: dict[str, Timing]) -> dict[str, object]:
    times = timings[name].milliseconds
    return {
        "ms a step": spread(times),
        "Over all": statistics.harmonic_mean(times),
        **{
            column: ratios(times, timings[other].milliseconds) if other != name else None
            for column, other in YARDSTICKS.items()
            if other in timings
        },
        "Loss": f"{timings[name].loss:.4f}",
    }


def main(
    works: tuple[Literal["mlp", "transformer", "small"], ...] = ("mlp", "transformer"),
    heats: tuple[Literal["best-ddp", "ddp", "tcp", "others", "bitwise"], ...] = ("best-ddp",),
    repeats: int = 3,
) -> None:
    """Times a step beside other trainers', and prints a table for each work and heat.

    Args:
        works: The models to train.
        heats: The sets of contenders. `ddp` and `others` have six each, and take three times as long as the rest.
    """
    report = Report("throughput")
    with scratch_folder() as scratch:
        for work, heat in itertools.product(map(WORK_TITLES.get, works), map(HEAT_TITLES.get, heats)):
            contenders = {name: each | {"work": work} for name, each in HEATS[heat].items()}
            timings = take_turns(scratch, contenders, repeats)
            report.table(f"{work}, {heat}", {name: row_of(name, timings) for name in timings})
            losses = {name: timing.loss for name, timing in timings.items() if name != LIMIT}
            check_same_loss(losses, 0.05)
            losses.pop(RAY_TRAIN, None)  # it deals the rows out in another order
            check_same_loss(losses, 0.005)


if __name__ == "__main__":
    rt.launch(main)
