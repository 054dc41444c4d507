"""A long drill: seeded kills, freezes and drains in one bitwise run must end in the calm run's checksum."""

from pathlib import Path

import raytrainer as rt
from raytrainer._cli.drill import drill

DIGITS = Path(__file__).parents[1] / "jobs" / "digits.py"
SHARDED = Path(__file__).parent / "contenders" / "soak_job.py"


def main(
    faults: int = 15, seed: int = 0, workers: int = 4, epochs: int = 10, fully_sharded: bool = False
) -> None:
    flags = ["--cluster.workers", str(workers), "--plan.epochs", str(epochs), "--cluster.hang-timeout", "3"]
    drill(SHARDED if fully_sharded else DIGITS, flags, faults=faults, seed=seed)


if __name__ == "__main__":
    rt.launch(main)
