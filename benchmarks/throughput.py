"""The time of a step in `rt.fit` beside torch's and Ray's own ways, on 2 workers of one thread."""

import statistics

from harness import Contender, Timing, check_same_loss, scratch_folder, take_turns
from report import Report, ratios, spread

import raytrainer as rt

LIMIT, TUNED, RAY_TRAIN = "No communication", "DDP, tuned", "Ray Train"
SHARDED, MAIN = "raytrainer, sharded", "raytrainer, main"
CONTENDERS: dict[str, Contender] = {
    SHARDED: {"script": "ours"},
    TUNED: {"script": "plain_torch", "kind": "ddp"},
    MAIN: {"script": "ours", "optimize": "main"},
    "raytrainer, sharded, over TCP": {"script": "ours", "env": {"RAYTRAINER_SHARED_MEMORY": "0"}},
    LIMIT: {"script": "plain_torch", "kind": "alone", "keep_memory": True},
    "DDP, tuned, with our allocator settings": {"script": "plain_torch", "kind": "ddp", "keep_memory": True},
    "ZeRO, tuned": {"script": "plain_torch", "kind": "zero", "keep_memory": True},
    "ZeRO, tuned, with parameter buckets": {
        "script": "plain_torch",
        "kind": "zero buckets",
        "keep_memory": True,
    },
    "DDP, defaults": {"script": "plain_torch", "kind": "ddp", "tuned": False},
    "FSDP2": {"script": "plain_torch", "kind": "fsdp", "keep_memory": True},
    RAY_TRAIN: {"script": "ray_train"},
}
FOUR, BITWISE = "raytrainer, 4 micro-batches", "raytrainer, 4 micro-batches, bitwise"
MORE: dict[str, dict[str, Contender]] = {
    "3M transformer": {
        FOUR: {"script": "ours", "micro_batches": 4},
        BITWISE: {"script": "ours", "micro_batches": 4, "bitwise": True},
    }
}


def row_of(name: str, timings: dict[str, Timing]) -> dict[str, object]:
    times = timings[name].milliseconds
    return {
        "ms a step": spread(times),
        "Over all": statistics.harmonic_mean(times),
        **{
            column: ratios(times, timings[other].milliseconds) if other != name else None
            for column, other in {"Sharded's speed over it": SHARDED, "Main's": MAIN}.items()
            if other in timings
        },
        "Loss": f"{timings[name].loss:.4f}",
    }


def main(
    works: tuple[str, ...] = ("18M MLP", "3M transformer"), repeats: int = 5, only: tuple[str, ...] = ()
) -> None:
    """Args:
    only: Contenders by name. The default is all.
    """
    report = Report("throughput")
    with scratch_folder() as scratch:
        for work in works:
            everyone = CONTENDERS | MORE.get(work, {})
            timings = take_turns(
                scratch, {name: everyone[name] | {"work": work} for name in only or everyone}, repeats
            )
            report.table(work, {name: row_of(name, timings) for name in timings})
            if {FOUR, BITWISE} <= timings.keys():
                cost = ratios(timings[FOUR].milliseconds, timings[BITWISE].milliseconds)
                report.table("4 micro-batches", {"Bitwise": {"Speed over the default": cost}})
            losses = {name: timing.loss for name, timing in timings.items() if name != LIMIT}
            check_same_loss(losses, 0.05)
            losses.pop(RAY_TRAIN, None)  # it deals the rows out in another order
            check_same_loss(losses, 0.005)


if __name__ == "__main__":
    rt.launch(main)
