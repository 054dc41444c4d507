"""Keeps asking Ray for the most workers allowed, and knows which are starting, ready, leaving or silent.

The actors are independent, so the pending ones are the demand that Ray's autoscaler sees.
"""

import logging
import time
from collections.abc import Callable
from typing import Protocol

import ray

from raytrainer._core.errors import ClusterError, DeviceLostError, MissingDeviceError, UnsharedStorageError
from raytrainer._core.settings import Cluster
from raytrainer._data.feed import View
from raytrainer._ray import internals, runtime
from raytrainer._ray.demand import Demand
from raytrainer._ray.worker_spec import WorkerSpec
from raytrainer._ray.workers.actor import RemoteWorker
from raytrainer._ray.workers.handle import ActorLostError, WorkerHandle, finished
from raytrainer._worker.worker import Heartbeat

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_STARTING_SILENCE_SECONDS = 60.0  # loading a large library holds the GIL
_DRAIN_CHECK_SECONDS = 0.25
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 20.0, 60.0
_PROBE_AGAIN_SECONDS = 15.0
_QUARANTINE_SECONDS = 60.0

Warn = Callable[[str], None]
"""Is told that the driver's own node is about to go."""


class Clock(Protocol):
    """The part of the `time` module that membership uses, so that a test can pass its own."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class WatchedTime:
    """A clock that stands still while the driver isn't looking: a sleeping laptop has no hung workers."""

    def __init__(self, clock: Clock) -> None:
        self.now = 0.0
        self._clock, self._last = clock, clock.monotonic()

    def advance(self) -> None:
        moment = self._clock.monotonic()
        self.now += min(moment - self._last, 0.5)
        self._last = moment


class ActorPool:
    def __init__(self, spec: WorkerSpec, cluster: Cluster, warn: Warn, clock: Clock = time) -> None:
        self.members: list[WorkerHandle] = []
        self._clock, self.time = clock, WatchedTime(clock)
        self.view: View | None = None
        """The rows in use, which a newcomer fetches before it joins."""
        self._spec, self._placement, self._cluster = spec, spec.placement, cluster
        self._warn, self._own_node = warn, ray.get_runtime_context().get_node_id()
        self._drains_checked, self._draining = 0.0, set[str]()
        self._failed_starts = 0
        self._quarantined: dict[WorkerHandle, float] = {}
        """Actors that hold a bad GPU, and until when."""
        self._demand = Demand()
        self._wanted = self._placement.wanted(self._cpus())
        self._recruit()

    @property
    def available(self) -> list[WorkerHandle]:
        return [member for member in self.members if member.available]

    def update(self) -> dict[WorkerHandle, str]:
        """Look without waiting. Returns the members that were lost, each with the cause."""
        self.time.advance()
        lost = {}
        done = finished(
            [ref for member in self.members for ref in (member.starting, member.heartbeat) if ref]
        )
        for member in self.members:
            try:
                if member.starting in done:
                    self._advance_start(member)
                self._listen(member, answered=member.heartbeat in done)
            except ActorLostError as loss:
                lost[member] = str(loss)
        for member in lost:
            self._failed_starts += member.starting is not None
            member.kill()
        self._end_quarantines()
        self._check_nodes()
        lost |= self._shed_surplus()
        self._recruit()
        return lost

    def await_available(self, count: int, idle: Callable[[], None]) -> None:
        began, next_notice = self._clock.monotonic(), _FIRST_NOTICE_SECONDS
        if count > len(self.available) and self.view is not None:
            next_notice = 0
        while True:
            for member in self.members:
                if member.leaving:
                    member.kill()
            self.update()
            if len(self.available) >= count:
                return
            waited = self._clock.monotonic() - began
            if waited > self._cluster.wait_timeout:
                raise ClusterError(
                    f"Gave up after {self._cluster.wait_timeout:g} s. {self._shortage()} Add nodes, lower "
                    "Cluster.workers or raise Cluster.wait_timeout, then run the same command again."
                )
            if waited >= next_notice:
                log.warning("Waiting for workers. %s", self._shortage())
                next_notice = waited + _NOTICE_SECONDS
            idle()
            self._clock.sleep(0.01)

    def close(self) -> None:
        for member in [*self.members, *self._quarantined]:
            member.kill()
        self._demand.withdraw()

    def _recruit(self) -> None:
        if self._failed_starts > max(3, self._cluster.max_restarts) * self._placement.most:
            raise ClusterError(
                f"{self._failed_starts} workers in a row died while starting. Check that every node has "
                "raytrainer and the task's packages, and memory enough to build the task."
            )
        self.members = [member for member in self.members if not member.gone]
        for _ in range(self._wanted - sum(not member.leaving for member in self.members)):
            actor = RemoteWorker.options(**runtime.actor_options(self._placement)).remote()
            self.members.append(WorkerHandle(actor, starting=actor.start.remote(self._spec)))

    def _advance_start(self, member: WorkerHandle) -> None:
        try:
            result = member.fetch(member.starting)
        except UnsharedStorageError as refusal:
            self._keep_out(member, refusal)
            return
        except (DeviceLostError, MissingDeviceError) as failure:
            self._quarantine(member, failure)
            return
        if member.place is None:
            member.place, member.refusal = result, None
            # This answer counts as a heartbeat, so that nobody joins the group unwatched.
            member.last_beat, member.asked_at = Heartbeat(), self.time.now
            member.starting = member.actor.call.remote("warm", self.view) if self.view else None
        else:
            member.starting = None
        self._failed_starts = 0

    def _keep_out(self, member: WorkerHandle, refusal: UnsharedStorageError) -> None:
        """One bad node doesn't end a run that is under way. The actor stays, or Ray would put the next one there."""
        if self.view is None:
            raise refusal
        if member.refusal is None:
            log.warning("A new worker stays out until it reaches the storage. %s", refusal)
        member.refusal = str(refusal)
        member.starting = member.actor.start.remote(self._spec, after=_PROBE_AGAIN_SECONDS)

    def _quarantine(self, member: WorkerHandle, failure: DeviceLostError | MissingDeviceError) -> None:
        """A bad GPU doesn't end the run. Its actor stays a while, or Ray would give that GPU to the replacement."""
        if self.view is None and isinstance(failure, MissingDeviceError):
            raise failure
        log.warning(
            "A new worker stays out, and holds its GPU for a minute so that no other gets it. %s", failure
        )
        self.members = [each for each in self.members if each is not member]
        self._quarantined[member] = self.time.now + _QUARANTINE_SECONDS

    def _end_quarantines(self) -> None:
        """Some errors pass, as when a killed process still held the GPU."""
        for member in [each for each, until in self._quarantined.items() if self.time.now > until]:
            member.kill()
            del self._quarantined[member]

    def _listen(self, member: WorkerHandle, answered: bool) -> None:
        silence = self.time.now - member.asked_at
        if answered:
            ref, member.heartbeat = member.heartbeat, None
            member.last_beat = member.fetch(ref)
        elif member.heartbeat is None and silence >= min(_HEARTBEAT_SECONDS, self._cluster.hang_timeout / 4):
            member.heartbeat, member.asked_at = member.actor.heartbeat.remote(), self.time.now
        elif member.heartbeat is not None and member.last_beat is not None:
            limit = max(self._cluster.hang_timeout, _STARTING_SILENCE_SECONDS if member.starting else 0)
            if silence > limit:
                raise ActorLostError(f"{member} sent no heartbeat for {limit:g} s")

    def _cpus(self) -> float:
        nodes = ray.nodes() if self._placement.spares_cpu else []
        return sum(
            n["Resources"].get("CPU", 0) for n in nodes if n["Alive"] and n["NodeID"] not in self._draining
        )

    def _want_more(self) -> None:
        cpus = self._cpus()
        before, self._wanted = self._wanted, self._placement.wanted(cpus)
        shortfall = self._placement.shortfall(cpus)
        if self._wanted != before or self._demand.is_met():
            self._demand.withdraw()
        elif shortfall and not self._demand and len(self.available) == self._wanted:
            self._demand.add(shortfall)

    def _shed_surplus(self) -> dict[WorkerHandle, str]:
        """The youngest. On a notice they leave between steps. After a loss they can't: the step waits for data."""
        for member in [each for each in self.members if not each.leaving and not each.gone][self._wanted :]:
            member.leaving = member.surplus = True
        ended = [
            member for member in self.members if member.surplus and not member.gone and not self._draining
        ]
        for member in ended:
            member.kill()
        return {m: f"{m} was ended, to leave the lazy data set a CPU on the smaller cluster" for m in ended}

    def _check_nodes(self) -> None:
        if self.time.now - self._drains_checked >= _DRAIN_CHECK_SECONDS:
            self._drains_checked, self._draining = self.time.now, internals.draining_nodes()
            self._want_more()
            for member in self.members:
                member.leaving |= member.place is not None and member.place.node in self._draining
            if self._own_node in self._draining:
                self._warn("a notice to the driver's node")

    def _shortage(self) -> str:
        needs, free = self._placement.resources, ray.available_resources()
        reasons = {f" {member.refusal}" for member in self.members if member.refusal}
        if self._quarantined:
            reasons.add(f" The GPUs of {len(self._quarantined)} more have failed.")
        return (
            f"{len(self.available)} of the {self._placement.least} needed are ready. Each takes "
            f"{', '.join(f'{amount:g} {name}' for name, amount in needs.items())}, and the cluster has "
            f"{', '.join(f'{free.get(name, 0):g} {name}' for name in needs)} free."
        ) + "".join(reasons)
