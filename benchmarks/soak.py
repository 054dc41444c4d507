"""A long drill: seeded kills, freezes and drains in one bitwise run must end in the calm run's checksum."""

from pathlib import Path

import raytrainer as rt
from raytrainer._cli.drill import drill

DIGITS = Path(__file__).parents[1] / "jobs" / "digits.py"


def main(faults: int = 15, seed: int = 0, workers: int = 4, epochs: int = 10) -> None:
    flags = ["--cluster.workers", str(workers), "--plan.epochs", str(epochs), "--cluster.hang-timeout", "3"]
    drill(DIGITS, flags, faults=faults, seed=seed)


if __name__ == "__main__":
    rt.launch(main)
