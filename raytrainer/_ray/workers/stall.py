"""Detects workers that send heartbeats but make no progress."""

import logging
from collections.abc import Sequence

import ray
from ray.exceptions import RayError

from raytrainer._core.errors import ClusterError
from raytrainer._core.settings import Cluster
from raytrainer._ray.workers.actor_pool import WatchedTime
from raytrainer._ray.workers.handle import WorkerHandle

log = logging.getLogger(__name__)

# These limits are multiples of `Cluster.hang_timeout`.
_DEADLOCK, _STUCK_WARNING, _STUCK_LIMIT = 5, 10, 60
_DATA_WARNING_SECONDS = 30.0
_NO_DATA = "A worker has waited %.0f s for a block of data. If its node was lost, Ray needs a free CPU to rebuild it."


class StallWatch:
    """Watches the progress of the workers during one call to them."""

    def __init__(self, time: WatchedTime, cluster: Cluster) -> None:
        self._time, self._cluster = time, cluster
        self._progress: object = None
        self._since = time.now
        self._warned = False

    def is_deadlock(self, group: Sequence[WorkerHandle], busy: Sequence[WorkerHandle]) -> bool:
        """Return whether all busy workers have long been waiting for each other.

        Any other stall logs a warning first, and raises `ClusterError` if it lasts.
        """
        beats = [worker.last_beat for worker in busy if worker.last_beat]
        if beats != self._progress:
            self._progress, self._since, self._warned = beats, self._time.now, False
        # Count time only up to the oldest heartbeat request. A frozen worker is for the `ActorPool` to detect.
        known_until = min((worker.asked_at for worker in busy), default=self._since)
        seconds, timeout = known_until - self._since, self._cluster.hang_timeout
        waits = {beat.waits_for for beat in beats}
        if waits == {"peers"}:
            return seconds > _DEADLOCK * timeout
        if "data" in waits:
            if seconds > self._cluster.wait_timeout:
                raise ClusterError(_NO_DATA % seconds + " The same command goes on from the last checkpoint.")
            if seconds > _DATA_WARNING_SECONDS and not self._warned:
                self._warned = True
                log.warning(_NO_DATA, seconds)
        elif seconds > _STUCK_LIMIT * timeout:
            raise ClusterError(
                f"The workers are alive, but got nowhere for {seconds:.0f} s. If a step really takes that "
                f"long, raise Cluster.hang_timeout. They are here:\n{_stacks(group, timeout)}"
            )
        elif seconds > _STUCK_WARNING * timeout and not self._warned:
            self._warned = True
            log.warning(
                "The workers got nowhere for %.0f s. They are here:\n%s", seconds, _stacks(group, timeout)
            )
        return False


def _stacks(group: Sequence[WorkerHandle], timeout: float) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, worker in enumerate(group):
        try:
            stack = ray.get(worker.actor.stack.remote(), timeout=timeout)
        except RayError:
            stack = "  no answer\n"
        ranks.setdefault(stack, []).append(str(rank))
    return "".join(f"Rank {', '.join(alike)}:\n{stack}" for stack, alike in ranks.items())
