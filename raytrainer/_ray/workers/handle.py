"""One actor, from the request for it until it is gone."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from raytrainer._core.errors import DeviceLostError, TaskError
from raytrainer._ray.workers.actor import Failure, WorkerAddress
from raytrainer._worker.worker import Heartbeat


class ActorLostError(Exception):
    pass


@dataclass(eq=False)
class WorkerHandle:
    actor: Any
    starting: Any = None
    """The call that must end before it may join."""
    place: WorkerAddress | None = None
    refusal: str | None = None
    """Why it is kept out."""
    leaving: bool = False
    surplus: bool = False
    """Whether it leaves because a lazy data set needs its CPU."""
    gone: bool = False
    died: bool = False
    """Whether it ended by itself, and not because it was put out."""
    heartbeat: Any = None
    asked_at: float = 0.0
    """When the last heartbeat was asked for, in watched time."""
    last_beat: Heartbeat | None = None
    """None until Ray has found it a place."""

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
        """The result of a finished call. Raises what the worker raised, or `ActorLostError`."""
        try:
            value = ray.get(ref)
        except OutOfMemoryError:
            raise TaskError(
                f"Ray ended {self}, because its node ran out of memory. Lower Plan.micro_batch_size, or put "
                "fewer workers on each node."
            ) from None
        except RayActorError:  # "unavailable" too: Ray takes 13 s to call a dead node dead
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
    """The calls that have ended. Waits up to `timeout` for the first."""
    if not refs or (timeout and not ray.wait(refs, timeout=timeout)[0]):
        return set()
    return set(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
