"""The names of attempts and checkpoints, which also give their order."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ATTEMPT = re.compile(r"(\d+)\.([0-9a-f]{8})")
_CHECKPOINT = re.compile(rf"step-\d+-{_ATTEMPT.pattern}-(\d+)")


class Attempt(NamedTuple):
    """One driver's time in charge of a run. A later attempt compares as greater."""

    generation: int
    token: str

    def __str__(self) -> str:
        return f"{self.generation}.{self.token}"


def attempts_among(names: Iterable[str]) -> list[Attempt]:
    return [Attempt(int(match[1]), match[2]) for match in map(_ATTEMPT.fullmatch, names) if match]


def checkpoint_name(step: int, attempt: Attempt, save_number: int) -> str:
    return f"step-{step:08d}-{attempt}-{save_number}"


def step_of(checkpoint: str) -> int:
    return int(checkpoint.split("-")[1])


def attempt_of(checkpoint: str) -> Attempt:
    (attempt,) = attempts_among([checkpoint.split("-")[2]])
    return attempt


def newest_first(names: Iterable[str]) -> list[str]:
    """Sort the names of checkpoints, and drop all other names."""
    checkpoints = filter(_CHECKPOINT.fullmatch, names)
    return sorted(checkpoints, key=lambda name: (attempt_of(name), int(name.split("-")[3])), reverse=True)
