"""One call to `fit`: its checked arguments, wired to the workers and the data."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from raytrainer._checkpoint.store import RunStore, SupersededError
from raytrainer._data.feed import Feed, IndexedFeed
from raytrainer._data.opening import LocalSite
from raytrainer._data.sources import RayDataset, resolve
from raytrainer._data.splits import held_to, read_like
from raytrainer._doors import within_reach
from raytrainer._driver.callbacks import Callback, Callbacks
from raytrainer._driver.crew import Crew, LocalCrew
from raytrainer._driver.loop import Driver
from raytrainer._driver.monitor import Monitor
from raytrainer._driver.reminder import awaiting_data
from raytrainer._driver.reporter import Reporter
from raytrainer._driver.result import Result
from raytrainer._driver.session import Session
from raytrainer._driver.signals import StopNow
from raytrainer._driver.worker import Worker
from raytrainer._engine.device import borrowed_process, choose_device
from raytrainer._engine.task import Task
from raytrainer._errors import Interrupted
from raytrainer._preflight import (
    check_arguments,
    check_workers,
    validation_sets,
    warn_of_idle_workers,
)
from raytrainer._secrets import redact
from raytrainer._settings import Cluster, Plan, Run
from raytrainer._shipping import check_lasting
from raytrainer._storage import Location
from raytrainer._tracking.destination import default_storage

if TYPE_CHECKING:
    from raytrainer._cluster.site import MakeCrew, RaySite

Parts = tuple[Crew, Feed, dict[str, IndexedFeed]]


class Job:
    def __init__(
        self,
        make_task: Callable[[], Task],
        train: Any,
        valid: Any,
        plan: Plan,
        cluster: Cluster,
        run: Run,
        callbacks: Sequence[Callback],
    ) -> None:
        check_arguments(make_task, valid, plan, run, callbacks)
        self.make_task, self.plan, self.cluster, self.run = make_task, plan, cluster, run
        self.callbacks = Callbacks(callbacks)
        self.train = resolve(train, "training", plan)
        self.valid = {prefix: resolve(data, "validation") for prefix, data in validation_sets(valid).items()}

    def folder(self) -> Location:
        """Without `Run.name`, a new one each time."""
        name = self.run.name or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        storage = Location.parse(self.run.storage or default_storage())
        check_lasting(
            storage.path, "Run.storage", "Use a shared folder's absolute path, or s3://bucket/runs."
        )
        return storage / name

    def carry_out(
        self, store: RunStore, reporters: Sequence[Reporter], make_crew: "MakeCrew | None" = None
    ) -> Result:
        fetch = partial(within_reach, run=self.run, store=store)
        monitor = Monitor.of(self.run, list(self.valid))
        session = Session(self.plan, self.cluster, self.run, store, self.callbacks, reporters, fetch, monitor)
        with session.signals.handled():
            try:
                with session.signals.unmasking(), store.probing(), ExitStack() as stack:
                    session.check_early()
                    workers = self.cluster.workers
                    most = workers[1] if isinstance(workers, tuple) else workers or 1
                    check_workers(self.plan, most, resumes=session.resumes)
                    in_process = workers == 0
                    parts = (
                        self._start_here(stack, session)
                        if in_process
                        else self._start_on_ray(stack, session, make_crew)
                    )
                    reason = _driver(session, *parts).run()
            except StopNow:
                result = session.end("interrupted", f"interrupted by {session.signals.received}")
                raise self.callbacks.exit or Interrupted(result) from None
            except (KeyboardInterrupt, SystemExit):
                session.end("aborted", "ended at once")
                raise
            except BaseException as error:
                cause = redact(str(error)).partition("\n")[0].rstrip(":") or type(error).__name__
                session.end("superseded" if isinstance(error, SupersededError) else "failed", cause)
                raise
            result = session.end("finished", reason)
        if self.callbacks.exit:
            raise self.callbacks.exit
        return result

    def _start_here(self, stack: ExitStack, session: Session) -> Parts:
        device = choose_device(self.cluster.device)
        stack.enter_context(borrowed_process(device))
        worker = Worker(self.make_task, self.plan, device, sharded=self.cluster.optimize == "sharded")
        crew = LocalCrew(worker, str(device))
        on_ray = any(isinstance(source, RayDataset) for source in [self.train, *self.valid.values()])
        site = self._connect(stack, session) if on_ray else LocalSite(stack, self.plan)
        if on_ray:  # it runs once the readers are gone, and before Ray is
            stack.callback(worker.close_loaders)
        return crew, *self._open_feeds(site, crew.watch)

    def _start_on_ray(self, stack: ExitStack, session: Session, make_crew: "MakeCrew | None") -> Parts:
        from raytrainer._cluster.recipe import Recipe, pickle_task

        pickled = pickle_task(self.make_task)
        site = self._connect(stack, session)
        placement = site.place(self.train, read_once=list(self.valid.values()))
        check_workers(self.plan, placement.most, resumes=session.resumes)
        warn_of_idle_workers(self.plan, placement.most, resumes=session.resumes)
        recipe = Recipe(
            pickled, self.plan, placement, self.cluster.optimize == "sharded", session.store.probe
        )
        crew, feeds = site.start(recipe, partial(self._open_feeds, site), make_crew)
        for reporter in session.reporters:
            reporter.warm_up()
        return crew, *feeds

    def _connect(self, stack: ExitStack, session: Session) -> "RaySite":
        from raytrainer._cluster.site import RaySite

        site = RaySite(stack, self.plan, self.cluster, session.signals.receive)
        session.signals.install()
        return site

    def _open_feeds(
        self, site: "RaySite | LocalSite", idle: Callable[[], None]
    ) -> tuple[Feed, dict[str, IndexedFeed]]:
        train = site.open_for_training(self.train, idle)
        known_by = train.fingerprint(awaiting_data(idle))
        valid = {prefix: read_like(source, known_by) for prefix, source in self.valid.items()}
        return train, {
            prefix: held_to(site.open_in_order(source, "validation", idle), known_by, "validation")
            for prefix, source in valid.items()
        }


def _driver(session: Session, crew: Crew, train: Feed, valid: Mapping[str, IndexedFeed]) -> Driver:
    session.facts["data.train"] = train.fingerprint(awaiting_data(crew.watch))
    session.facts["plan.shuffle_window"] = train.window
    for prefix, feed in valid.items():
        session.facts[f"data.{prefix.rstrip('/')}"] = feed.fingerprint()
    return Driver(session, crew, train, {prefix: feed.head() for prefix, feed in valid.items()})
