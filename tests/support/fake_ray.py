"""A clock and a Ray cluster that a test controls, so that membership's timeouts pass without waiting."""

from dataclasses import dataclass
from types import SimpleNamespace

import ray

from raytrainer._ray import internals
from raytrainer._ray.workers import actor_pool
from raytrainer._ray.workers.actor import WorkerAddress
from raytrainer._worker.messages import Heartbeat


class FakeClock:
    def __init__(self):
        self._now = 1000.0

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self._now += seconds


class FakeActor:
    """A worker on a node of its own. It answers calls according to its attributes."""

    def __init__(self, number, clock):
        self.node = f"node {number}"
        self.placed = self.dead = self.frozen = False
        self.loading = False
        """While true, its `start` does not return."""
        self.start_result = WorkerAddress(self.node, f"127.0.1.{number}", number)
        self.beat = Heartbeat()

        def start(spec, after=0):
            due = clock.monotonic() + after
            return _Call(
                self, lambda: self.start_result, lambda: not self.loading and clock.monotonic() >= due
            )

        self.start = SimpleNamespace(remote=start)
        self.heartbeat = SimpleNamespace(remote=lambda: _Call(self, lambda: self.beat))
        self.stack = SimpleNamespace(remote=lambda: _Call(self, lambda: f"  the stack on {self.node}\n"))
        self.call = SimpleNamespace(remote=lambda *_: _Call(self, lambda: None))


@dataclass(eq=False)
class _Call:
    actor: FakeActor
    result: object
    has_returned: object = lambda *_: True

    def is_done(self):
        return self.actor.dead or (self.actor.placed and not self.actor.frozen and self.has_returned())

    def get(self, timeout=None):
        if self.actor.dead:
            raise ray.exceptions.ActorDiedError
        if not self.is_done():
            raise ray.exceptions.GetTimeoutError
        return self.result()


class FakeRay:
    """Stands in for the calls that the actor pool makes. It places actors in order, while it has `room`."""

    def __init__(self, monkeypatch):
        self.clock, self.actors, self.draining, self.room = FakeClock(), [], set(), 99
        self.on_creation = lambda actor: None
        monkeypatch.setattr(
            actor_pool.RemoteWorker, "options", lambda **_: SimpleNamespace(remote=self._create)
        )
        monkeypatch.setattr(internals, "draining_nodes", lambda: set(self.draining))
        monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "head"))
        monkeypatch.setattr(ray, "available_resources", dict)
        monkeypatch.setattr(ray, "kill", lambda actor: setattr(actor, "dead", True))
        monkeypatch.setattr(ray, "get", _Call.get)
        monkeypatch.setattr(ray, "wait", self._wait)

    def _create(self):
        self.actors.append(actor := FakeActor(len(self.actors), self.clock))
        self.on_creation(actor)
        return actor

    def _wait(self, calls, **_):
        for actor in [actor for actor in self.actors if not actor.dead][: self.room]:
            actor.placed = True
        return [call for call in calls if call.is_done()], [call for call in calls if not call.is_done()]
