"""A crew that strikes its own workers on a seeded schedule."""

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
from raytrainer._worker.worker import ProgressReport, StepRange

_KINDS = ("kill", "freeze", "drain")
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


@dataclass(frozen=True)
class Fault:
    step: int
    """It strikes while the steps after this one run."""
    kind: str
    victim: int
    """Its rank, modulo the size of the group."""


def schedule(faults: int, steps: int, seed: int) -> list[Fault]:
    """Each kind in turn, at random steps that leave room for a last worker to join."""
    chance = random.Random(seed)
    room = range(1, max(2, steps * 9 // 10))
    chosen = sorted(chance.sample(room, min(faults, len(room))))
    return [Fault(step, _KINDS[n % len(_KINDS)], chance.randrange(1 << 16)) for n, step in enumerate(chosen)]


class FaultyWorkerGroup(RayWorkerGroup):
    def __init__(
        self,
        actor_pool: ActorPool,
        placement: Placement,
        cluster: Cluster,
        *,
        faults: Sequence[Fault],
        on_strike: Callable[[Fault, int], None],
    ) -> None:
        super().__init__(actor_pool, placement, cluster)
        self._on_strike = on_strike
        self._due = deque([*faults, Fault(faults[-1].step + 1, "add", 0)])

    def await_workers(self, count: int, idle: Callable[[], None]) -> None:
        # With a straggler, the first change of the group would be one that no seed scheduled.
        super().await_workers(count if self._generation else max(count, min(2, self.most)), idle)

    def train(self, span: StepRange, on_progress: Callable[[ProgressReport], bool]) -> Profile | None:
        if self._due and span.step >= self._due[0].step:
            if len(self._group) < min(2, self.most):
                # A short job would end before the replacement had started, so wait for it and let it join.
                self._actor_pool.await_available(2, lambda: None)
                self._newcomer_seen = -math.inf
                return None
            self._strike(self._due.popleft())
        if self._due:
            until_next = max(1, self._due[0].step - span.step)
            span = replace(span, most_steps=min(span.most_steps or until_next, until_next))
        return super().train(span, on_progress)

    def _strike(self, fault: Fault) -> None:
        if fault.kind == "add":
            return
        rank = fault.victim % len(self._group)
        self._on_strike(fault, rank)
        if fault.kind == "drain":
            self._group[rank].leaving = True
        else:
            self._group[rank].actor.signal_self.remote(_SIGNALS[fault.kind])
