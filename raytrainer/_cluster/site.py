"""Sets a run up on Ray: the workers and the data start side by side, and none outlives it."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
import ray.cloudpickle
import torch

from raytrainer._cluster import feeds, ray_internals, runtime
from raytrainer._cluster.actor import Recipe
from raytrainer._cluster.crew import RayCrew
from raytrainer._cluster.placement import Capacity, Placement, place
from raytrainer._cluster.roster import Roster
from raytrainer._data.feed import Feed, IndexedFeed
from raytrainer._data.sources import Source, Tables
from raytrainer._driver.reminder import awaiting_data
from raytrainer._driver.session import Session
from raytrainer._engine.device import Numerics
from raytrainer._errors import ConfigError
from raytrainer._settings import Cluster

MakeCrew = Callable[[Roster, Placement, Cluster], RayCrew]


def pickle_task(make_task: Callable[[], Any]) -> bytes:
    try:
        return ray.cloudpickle.dumps(make_task)
    except Exception as error:
        raise ConfigError(
            f"make_task can't be sent to the workers: {error}. Open files, locks and connections inside the "
            "task's constructor instead of passing them in."
        ) from None


class RaySite:
    def __init__(
        self, stack: ExitStack, session: Session, train: Source, valid: Mapping[str, Source]
    ) -> None:
        self._stack, self._session, self._train, self._valid = stack, session, train, valid
        self.needs_ray_data = not all(isinstance(source, Tables) for source in [train, *valid.values()])
        self._own = stack.enter_context(runtime.connected(session.cluster))
        stack.enter_context(ray_internals.without_alarms())
        session.signals.install()

    def place(self) -> Placement:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        capacity = Capacity(
            ray.cluster_resources(),
            len(nodes),
            {} if self._own else ray_internals.autoscaler_limits(),
            min(runtime.usable_cores(), torch.get_num_threads()) if self._own else None,
            has_mps=len(nodes) == 1 and torch.backends.mps.is_available(),
        )
        return place(self._session.cluster, capacity, streams=feeds.streams(self._train))

    def start_crew(self, placement: Placement, pickled_task: bytes, make_crew: MakeCrew | None) -> RayCrew:
        session = self._session
        recipe = Recipe(
            pickled_task,
            [os.path.abspath(path) for path in sys.path],
            session.plan,
            Numerics.current(),
            placement.device,
            placement.threads,
            session.cluster.optimize == "sharded",
            session.store.probe,
        )
        roster = Roster(recipe, placement, session.cluster)
        self._stack.callback(roster.close)
        return (make_crew or RayCrew)(roster, placement, session.cluster)

    def open_feeds(self, idle: Callable[[], None]) -> tuple[Feed, dict[str, IndexedFeed]]:
        plan, idle = self._session.plan, awaiting_data(idle)
        if self.needs_ray_data:
            import ray.data  # noqa: F401 (it sets its logging up on import)

            self._stack.enter_context(feeds.quiet_ray_data())
        valid = {name: feeds.read_once(source, plan, idle) for name, source in self._valid.items()}
        train = feeds.open_training_feed(self._train, plan, idle)
        self._stack.callback(train.close)
        return train, valid
