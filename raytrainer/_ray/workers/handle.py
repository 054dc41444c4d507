"""The driver's handle on one worker actor."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from raytrainer._core.errors import DeviceLostError
from raytrainer._ray.workers.actor import Failure, WorkerAddress
from raytrainer._worker.messages import Heartbeat


class ActorLostError(Exception):
    """A worker's actor has died, stopped answering or lost its GPU."""


@dataclass(eq=False)
class WorkerHandle:
    """The state of one worker actor, from the request for it until it is gone."""

    actor: Any
    starting: Any = None
    """The pending start-up call, which must finish before the worker may join."""
    place: WorkerAddress | None = None
    refusal: str | None = None
    """The storage error that keeps the worker from joining, if any."""
    leaving: bool = False
    surplus: bool = False
    """Whether the worker is leaving because a lazy data set needs its CPU."""
    gone: bool = False
    died: bool = False
    """Whether the actor died by itself, rather than being killed by the driver."""
    ended_for_memory: bool = False
    """Whether Ray's memory monitor killed it."""
    heartbeat: Any = None
    asked_at: float = 0.0
    """When the last heartbeat was requested, by the pool's `WatchedTime`."""
    last_beat: Heartbeat | None = None
    """The latest heartbeat. None until Ray has scheduled the actor."""

    @property
    def available(self) -> bool:
        return self.starting is None and not self.leaving and not self.gone

    def __str__(self) -> str:
        return (
            f"the worker on {self.place.address} (pid {self.place.pid})"
            if self.place
            else "a starting worker"
        )

    def fetch(self, ref: Any) -> Any:
        """Return the result of a finished call. Raise the worker's error, or `ActorLostError` if it is lost."""
        try:
            value = ray.get(ref)
        except OutOfMemoryError:
            self.ended_for_memory = True
            raise ActorLostError(f"Ray ended {self}, because its node ran out of memory") from None
        # This includes "unavailable", since Ray takes about 13 s to declare a node dead.
        except RayActorError:
            self.died |= not self.gone
            raise ActorLostError(f"{self} died") from None
        if isinstance(value, Failure):
            if isinstance(value.error, DeviceLostError) and self.place:
                raise ActorLostError(f"{self} can't go on. {value.error}")
            raise value.error
        return value

    def kill(self) -> None:
        if not self.gone:
            self.gone = True
            ray.kill(self.actor)


def finished(refs: list[Any], timeout: float = 0) -> set[Any]:
    """Return the calls that have finished, after waiting up to `timeout` seconds for the first."""
    if not refs or (timeout and not ray.wait(refs, timeout=timeout)[0]):
        return set()
    return set(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
