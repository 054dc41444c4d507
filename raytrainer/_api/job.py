"""One call to `fit`: its checked arguments, wired to the workers and the data."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from raytrainer._api.adapters import fetch_for_workers
from raytrainer._api.arguments import check_arguments, check_workers, validation_sets, warn_of_idle_workers
from raytrainer._checkpoint.store import RunStore, SupersededError
from raytrainer._core.device import borrowed_process, choose_device
from raytrainer._core.errors import Interrupted
from raytrainer._core.reminder import awaiting_data
from raytrainer._core.result import Result
from raytrainer._core.secrets import redact
from raytrainer._core.settings import Cluster, Plan, Run
from raytrainer._core.storage import Location
from raytrainer._core.working_dir import check_lasting
from raytrainer._data.feed import Feed, IndexedFeed
from raytrainer._data.opening import LocalLauncher
from raytrainer._data.sources import RayDataset, resolve
from raytrainer._data.splits import held_to, read_like
from raytrainer._driver.callbacks import Callback, Callbacks
from raytrainer._driver.context import Session
from raytrainer._driver.loop import Driver
from raytrainer._driver.monitor import Monitor
from raytrainer._driver.reporter import Reporter
from raytrainer._driver.signals import StopNow
from raytrainer._driver.worker_group import LocalWorkerGroup, WorkerGroup
from raytrainer._engine.task import Task
from raytrainer._tracking.mlflow.destination import default_storage
from raytrainer._worker.worker import Worker

if TYPE_CHECKING:
    from raytrainer._ray.launcher import MakeWorkerGroup, RayLauncher

Parts = tuple[WorkerGroup, Feed, dict[str, IndexedFeed]]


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

    def execute(
        self,
        store: RunStore,
        reporters: Sequence[Reporter],
        make_worker_group: "MakeWorkerGroup | None" = None,
    ) -> Result:
        fetch = partial(fetch_for_workers, run=self.run, store=store)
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
                        else self._start_on_ray(stack, session, make_worker_group)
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
        worker_group = LocalWorkerGroup(worker, str(device))
        on_ray = any(isinstance(source, RayDataset) for source in [self.train, *self.valid.values()])
        launcher = self._connect(stack, session) if on_ray else LocalLauncher(stack, self.plan)
        if on_ray:  # it runs once the readers are gone, and before Ray is
            stack.callback(worker.close_loaders)
        return worker_group, *self._open_feeds(launcher, worker_group.watch)

    def _start_on_ray(
        self, stack: ExitStack, session: Session, make_worker_group: "MakeWorkerGroup | None"
    ) -> Parts:
        from raytrainer._ray.worker_spec import WorkerSpec, pickle_task

        pickled = pickle_task(self.make_task)
        launcher = self._connect(stack, session)
        placement = launcher.place(self.train, read_once=list(self.valid.values()))
        check_workers(self.plan, placement.most, resumes=session.resumes)
        warn_of_idle_workers(self.plan, placement.most, resumes=session.resumes)
        spec = WorkerSpec(
            pickled, self.plan, placement, self.cluster.optimize == "sharded", session.store.probe
        )
        worker_group, feeds = launcher.start(spec, partial(self._open_feeds, launcher), make_worker_group)
        for reporter in session.reporters:
            reporter.warm_up()
        return worker_group, *feeds

    def _connect(self, stack: ExitStack, session: Session) -> "RayLauncher":
        from raytrainer._ray.launcher import RayLauncher

        launcher = RayLauncher(stack, self.plan, self.cluster, session.signals.receive)
        session.signals.install()
        return launcher

    def _open_feeds(
        self, launcher: "RayLauncher | LocalLauncher", idle: Callable[[], None]
    ) -> tuple[Feed, dict[str, IndexedFeed]]:
        train = launcher.open_for_training(self.train, idle)
        known_by = train.fingerprint(awaiting_data(idle))
        valid = {prefix: read_like(source, known_by) for prefix, source in self.valid.items()}
        return train, {
            prefix: held_to(launcher.open_in_order(source, "validation", idle), known_by, "validation")
            for prefix, source in valid.items()
        }


def _driver(
    session: Session, worker_group: WorkerGroup, train: Feed, valid: Mapping[str, IndexedFeed]
) -> Driver:
    session.facts["data.train"] = train.fingerprint(awaiting_data(worker_group.watch))
    session.facts["plan.shuffle_window"] = train.window
    for prefix, feed in valid.items():
        session.facts[f"data.{prefix.rstrip('/')}"] = feed.fingerprint()
    return Driver(session, worker_group, train, {prefix: feed.head() for prefix, feed in valid.items()})
