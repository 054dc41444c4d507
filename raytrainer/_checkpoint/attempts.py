"""Decides which driver is in charge of a run's folder.

pyarrow has no conditional write. So each driver registers an attempt and writes only under names of its own.
Readers take the highest attempt, and a driver stops when it sees a higher one than its own.
"""

import uuid

from raytrainer._checkpoint.names import Attempt, attempt_of, attempts_among, newest_first
from raytrainer._core.errors import CheckpointError
from raytrainer._core.storage import Location


class SupersededError(CheckpointError):
    """A newer driver has taken the run over."""


class Attempts:
    def __init__(self, run_folder: Location) -> None:
        self.own = Attempt(0, uuid.uuid4().hex[:8])
        """This driver's attempt. Its generation is 0 until it has claimed the run."""
        self._run_folder, self._folder = run_folder, run_folder / "attempts"

    def registered(self) -> list[Attempt]:
        return attempts_among(self._folder.children())

    def register(self, attempt: Attempt) -> None:
        (self._folder / str(attempt)).write(b"")

    def claim(self) -> str:
        """Become the run's driver. Returns a token that is the same for every attempt in this folder."""
        checkpoints = newest_first((self._run_folder / "checkpoints").children())
        earlier = [*self.registered(), *map(attempt_of, checkpoints)]
        self.own = self.own._replace(generation=max(earlier).generation + 1 if earlier else 1)
        self.register(self.own)
        return min([*earlier, self.own]).token

    def check_claim(self) -> None:
        if self.own.generation and any(attempt > self.own for attempt in self.registered()):
            raise SupersededError(
                f"A newer driver has taken over the run in {self._run_folder}, so this one stops. "
                "To train two runs side by side, give each its own Run.name."
            )

    def status_file(self) -> Location | None:
        """The file of this driver's attempt, or of the newest one if it has none. It holds the run's status."""
        attempt = self.own if self.own.generation else max(self.registered(), default=None)
        return attempt and self._folder / str(attempt)
