"""Injects faults into a run's own workers on a seeded schedule, for `raytrainer drill`."""

import math
import random
import signal
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raytrainer._core.settings import Cluster
from raytrainer._engine.profile import Profile
from raytrainer._ray.placement import Placement
from raytrainer._ray.workers.actor_pool import ActorPool
from raytrainer._ray.workers.worker_group import RayWorkerGroup
from raytrainer._worker.messages import ProgressReport, StepRange

_KINDS = ("kill", "freeze", "drain")
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


@dataclass(frozen=True)
class Fault:
    """One scheduled fault: a worker is killed, frozen, drained or added."""

    step: int
    """The fault is injected once this many steps have finished."""
    kind: str
    victim: int
    """The rank of the affected worker, modulo the size of the group."""


def schedule(faults: int, steps: int, seed: int) -> list[Fault]:
    """Schedule each kind of fault in turn at random steps. The last tenth stays free for a worker to rejoin."""
    rng = random.Random(seed)
    candidates = range(1, max(2, steps * 9 // 10))
    chosen = sorted(rng.sample(candidates, min(faults, len(candidates))))
    return [Fault(step, _KINDS[n % len(_KINDS)], rng.randrange(1 << 16)) for n, step in enumerate(chosen)]


class FaultyWorkerGroup(RayWorkerGroup):
    """A worker group that injects the scheduled faults into its own workers."""

    def __init__(
        self,
        actor_pool: ActorPool,
        placement: Placement,
        cluster: Cluster,
        *,
        faults: Sequence[Fault],
        on_fault: Callable[[Fault, int], None],
    ) -> None:
        super().__init__(actor_pool, placement, cluster)
        self._on_fault = on_fault
        self._due = deque([*faults, Fault(faults[-1].step + 1, "add", 0)])

    def await_workers(self, count: int, idle: Callable[[], None], reason: str = "") -> None:
        # Start with two workers, or a late one would cause a regrouping that isn't on the schedule.
        super().await_workers(count if self._generation else max(count, min(2, self.max_size)), idle, reason)

    def train(self, steps: StepRange, on_progress: Callable[[ProgressReport], bool]) -> Profile | None:
        if self._due and steps.step >= self._due[0].step:
            if len(self._group) < min(2, self.max_size):
                # A short job would end before the replacement had started, so wait for it and let it join.
                self._actor_pool.await_available(2, lambda: None)
                self._newcomer_seen = -math.inf
                return None
            self._inject(self._due.popleft())
        if self._due:
            until_next = max(1, self._due[0].step - steps.step)
            steps = replace(steps, max_steps=min(steps.max_steps or until_next, until_next))
        return super().train(steps, on_progress)

    def _inject(self, fault: Fault) -> None:
        if fault.kind == "add":
            return
        rank = fault.victim % len(self._group)
        self._on_fault(fault, rank)
        if fault.kind == "drain":
            self._group[rank].leaving = True
        else:
            self._group[rank].actor.signal_self.remote(_SIGNALS[fault.kind])
