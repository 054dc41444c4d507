"""Sets work up on Ray: the workers and the data start side by side, and none outlives the call."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from raytrainer._cluster import feeds, ray_internals, runtime
from raytrainer._cluster.crew import RayCrew
from raytrainer._cluster.placement import Placement, place
from raytrainer._cluster.recipe import Recipe
from raytrainer._cluster.roster import Roster
from raytrainer._data.feed import Feed, IndexedFeed
from raytrainer._data.sources import Source, Tables
from raytrainer._driver.reminder import awaiting_data
from raytrainer._settings import Cluster, Plan

T = TypeVar("T")
Idle = Callable[[], None]
MakeCrew = Callable[[Roster, Placement, Cluster], RayCrew]


class RaySite:
    def __init__(self, stack: ExitStack, plan: Plan, cluster: Cluster) -> None:
        self._stack, self._plan, self._cluster = stack, plan, cluster
        self._own = stack.enter_context(runtime.connected(cluster))
        stack.enter_context(ray_internals.without_alarms())

    def place(self, train: Source | None = None) -> Placement:
        streams = train is not None and feeds.streams(train)
        return place(self._cluster, runtime.capacity(own=self._own), streams=streams)

    def start(
        self, recipe: Recipe, open_feeds: Callable[[Idle], T], make_crew: MakeCrew | None = None
    ) -> tuple[RayCrew, T]:
        if recipe.placement.leaves_cpu:
            crew = self._start_crew(recipe, make_crew)
            return crew, open_feeds(crew.watch)
        opened = open_feeds(lambda: None)  # first, while Ray Data still finds a CPU
        return self._start_crew(recipe, make_crew), opened

    def read_once(self, source: Source, idle: Idle) -> IndexedFeed:
        self._hush(source)
        return feeds.read_once(source, self._plan, awaiting_data(idle))

    def open_training_feed(self, source: Source, idle: Idle) -> Feed:
        self._hush(source)
        feed = feeds.open_training_feed(source, self._plan, awaiting_data(idle))
        self._stack.callback(feed.close)
        return feed

    def _start_crew(self, recipe: Recipe, make_crew: MakeCrew | None) -> RayCrew:
        roster = Roster(recipe, self._cluster)
        self._stack.callback(roster.close)
        return (make_crew or RayCrew)(roster, recipe.placement, self._cluster)

    def _hush(self, source: Source) -> None:
        if not isinstance(source, Tables):
            import ray.data  # noqa: F401 (it sets its logging up on import)

            self._stack.enter_context(feeds.quiet_ray_data())
