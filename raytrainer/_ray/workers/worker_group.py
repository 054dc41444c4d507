"""The group of actors that trains: forming it, calling it, and freeing its survivors when it breaks."""

import time
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import ray

from raytrainer._checkpoint.format import PartRecord
from raytrainer._comm.backends import serve_store
from raytrainer._comm.group import Rendezvous
from raytrainer._core.errors import DamagedError, NonFiniteUpdateError, PeerLostError, WorkersLostError
from raytrainer._core.settings import Cluster
from raytrainer._core.storage import Location
from raytrainer._data.feed import View
from raytrainer._engine.profile import Profile
from raytrainer._ray.placement import Placement
from raytrainer._ray.workers.actor_pool import ActorPool
from raytrainer._ray.workers.crashes import CrashLog
from raytrainer._ray.workers.handle import ActorLostError, WorkerHandle, finished
from raytrainer._ray.workers.stall import StallWatch
from raytrainer._worker.activity import last_activity
from raytrainer._worker.snapshots import HeldSnapshot, RankInfo
from raytrainer._worker.worker import ProgressReport, StepRange, Worker

P = ParamSpec("P")
T = TypeVar("T")

_TICK_SECONDS = 0.25  # each tick takes a millisecond or two from a worker on the same machine
# Workers that start together get ready together, and one regrouping is enough for them all.
_GATHER_SECONDS = 1.0
_MOST_DESCRIBED = 3


class RayWorkerGroup:
    def __init__(self, actor_pool: ActorPool, placement: Placement, cluster: Cluster) -> None:
        self.least, self.most, self.device = placement.least, placement.most, placement.device
        self._actor_pool, self._cluster = actor_pool, cluster
        self._group: list[WorkerHandle] = []
        self._calls: dict[Any, WorkerHandle] = {}
        self._store: Any = None
        self._generation = 0
        self._newcomer_seen: float | None = None
        self._last_lost: list[tuple[int, WorkerHandle, str | None]] = []
        self.crashes = CrashLog()

    @property
    def ranks(self) -> list[RankInfo]:
        return [RankInfo(member.place.node, member.leaving) for member in self._group if member.place]

    def await_workers(self, count: int, idle: Callable[[], None]) -> None:
        self._group = []
        self._actor_pool.await_available(count, idle)
        deadline = time.monotonic() + _GATHER_SECONDS
        while (
            not self._generation
            and len(self._actor_pool.available) < self.most
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)
            self._actor_pool.await_available(count, idle)

    def form(self, total_steps: int | None, head: View) -> dict[str, Any]:
        self._group, self._newcomer_seen = self._actor_pool.available[: self.most], None
        if not self._group:
            raise WorkersLostError("no worker is left")
        self._generation += 1
        host, size = ray.util.get_node_ip_address(), len(self._group)
        self._store = serve_store(host)  # on the driver, so that any worker may be lost
        places = [Rendezvous(host, self._store.port, self._generation, rank, size) for rank in range(size)]
        joiners = zip(self._group, places, strict=True)
        return self._complete({m.actor.call.remote("join", at, total_steps, head): m for m, at in joiners})[0]

    def wanted_change(self) -> str | None:
        if leaving := [member for member in self._group if member.leaving]:
            return f"{leaving[0]} was given notice" + (
                f", and {len(leaving) - 1} more" if leaving[1:] else ""
            )
        ready = len(self._actor_pool.available)
        if ready <= len(self._group):
            self._newcomer_seen = None
            return None
        self._newcomer_seen = self._newcomer_seen or time.monotonic()
        gathered = ready == self.most or time.monotonic() - self._newcomer_seen > _GATHER_SECONDS
        return "more workers became ready" if gathered else None

    def each(self, method: Callable[Concatenate[Worker, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return self._complete({m.actor.call.remote(method.__name__, *args, **kwargs): m for m in self._group})

    def train(self, span: StepRange, on_progress: Callable[[ProgressReport], bool]) -> Profile | None:
        leader, halting = self._group[0], False
        self._actor_pool.view = span.view
        progress_report = leader.actor.progress_report.remote()

        def take_report() -> None:
            nonlocal halting, progress_report
            if finished([progress_report]):
                answer, progress_report = (
                    self._fetch(leader, progress_report),
                    leader.actor.progress_report.remote(),
                )
                if on_progress(answer) and not halting:
                    halting = True
                    leader.actor.halt.remote(span.number)  # it tells the others within the step

        profile = self._complete({m.actor.call.remote("train", span): m for m in self._group}, take_report)[0]
        # One thread answers pulses in order, so between them these two hold all the remaining steps.
        for answer in self._complete(
            {progress_report: leader, leader.actor.progress_report.remote(): leader}
        ):
            on_progress(answer)
        return profile

    def begin_save(
        self, folder: Location, snapshot: HeldSnapshot | None
    ) -> Callable[[], list[PartRecord] | None]:
        self.each(Worker.begin_save, folder, snapshot)
        writes = {member.actor.receipts.remote(): member for member in self._group}
        written: dict[Any, list[PartRecord]] = {}

        def receipts() -> list[PartRecord] | None:
            for ref in finished([ref for ref in writes if ref not in written]):
                written[ref] = self._fetch(writes[ref], ref)
            return [each for ref in writes for each in written[ref]] if len(written) == len(writes) else None

        return receipts

    def post_mortem(self) -> str:
        return "".join(
            f"\nRank {rank} was {doing or 'joining its group'}. {self.crashes.how_it_ended(member)}".rstrip()
            for rank, member, doing in self._last_lost[:_MOST_DESCRIBED]
        )

    def watch(self) -> None:
        lost = self._actor_pool.update()
        if any(member in self._group for member in lost):
            self._break(lost)

    def _complete(self, calls: dict[Any, WorkerHandle], tick: Callable[[], None] = lambda: None) -> list[Any]:
        """Wait for the calls' results, watching the workers meanwhile."""
        self._calls, results = dict(calls), {}
        stall = StallWatch(self._actor_pool.time, self._cluster)
        while self._calls:
            for ref in (done := finished(list(self._calls), _TICK_SECONDS)):
                results[ref] = self._fetch(self._calls.pop(ref), ref)
            self.watch()
            if not done:  # once calls end, the workers stand idle while the driver works
                tick()
            if stall.is_deadlock(self._group, list(self._calls.values())):
                self._break({}, "the workers are alive, but can't reach each other")
        return [results[ref] for ref in calls]

    def _fetch(self, member: WorkerHandle, ref: Any) -> Any:
        try:
            return member.fetch(ref)
        except ActorLostError as loss:
            self._break({member: str(loss)})
        except PeerLostError as error:
            self._break({}, f"the workers lost touch with each other ({error})")
        except (DamagedError, NonFiniteUpdateError):  # the driver goes on, from another state
            self._free_survivors({})
            raise

    def _break(self, lost: dict[WorkerHandle, str], otherwise: str = "a worker was lost") -> NoReturn:
        self._free_survivors(lost)
        ranks = {rank: member for rank, member in enumerate(self._group) if member in lost}
        causes = [f"rank {rank}, {lost[member]}" for rank, member in ranks.items()]
        self._last_lost = [(rank, member, last_activity(self._store, rank)) for rank, member in ranks.items()]
        self._group = []
        raise WorkersLostError("; ".join(causes) or otherwise)

    def _free_survivors(self, lost: dict[WorkerHandle, str]) -> None:
        """Wake the workers that wait for a peer. Adds to `lost` those that don't come free in time."""
        for member in lost:
            member.kill()
        busy, self._calls = self._calls, {}
        busy |= {
            member.actor.leave.remote(self._generation): member for member in self._group if not member.gone
        }
        deadline = self._actor_pool.time.now + 2 * self._cluster.hang_timeout
        while busy := {ref: member for ref, member in busy.items() if not member.gone}:
            for ref in finished(list(busy), _TICK_SECONDS):
                member = busy.pop(ref)
                try:
                    member.fetch(ref)  # raises the user's exception, if that was the first cause
                except (PeerLostError, DamagedError, NonFiniteUpdateError):
                    pass
                except ActorLostError as loss:
                    lost.setdefault(member, str(loss))
                    member.kill()
            lost |= {member: why for member, why in self._actor_pool.update().items() if member not in lost}
            for member in busy.values() if self._actor_pool.time.now > deadline else ():
                lost.setdefault(member, f"{member} did not come free")
                member.kill()
