"""The public functions: they check the arguments and wire the parts together."""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from raytrainer._checkpoint.store import RunStore, SupersededError
from raytrainer._data.feed import Feed, IndexedFeed, check_not_empty
from raytrainer._data.sources import RayDataset, Source, read_here, resolve
from raytrainer._driver.blame import blaming
from raytrainer._driver.callbacks import Callback, Callbacks
from raytrainer._driver.crew import Crew, LocalCrew
from raytrainer._driver.loop import Driver
from raytrainer._driver.origin import naming_the_remedy, open_checkpoint
from raytrainer._driver.result import Result
from raytrainer._driver.session import Session
from raytrainer._driver.signals import StopNow
from raytrainer._driver.worker import Worker
from raytrainer._engine.device import borrowed_process, choose_device
from raytrainer._engine.state import load_weights
from raytrainer._engine.task import Task
from raytrainer._errors import CheckpointError, Interrupted
from raytrainer._preflight import (
    check_arguments,
    check_make_task,
    check_workers,
    validation_sets,
    warn_of_idle_workers,
)
from raytrainer._settings import Cluster, Plan, Run
from raytrainer._storage import Location
from raytrainer._tracking.console import ConsoleReporter
from raytrainer._tracking.destination import Destination, home
from raytrainer._tracking.mlflow_run import download
from raytrainer._tracking.tracker import Tracker

TaskT = TypeVar("TaskT", bound=Task)


def fit(
    make_task: Callable[[], Task],
    train: Any,
    valid: Any = None,
    *,
    plan: Plan,
    cluster: Cluster = Cluster(),
    run: Run = Run(),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train the task that `make_task()` builds, and return only when training is complete.

    Data is a path, URI or pattern of Parquet files (or a list of them), a `ray.data.Dataset`, a pyarrow
    table or a pandas frame. `valid` may be a dict of named sets. The same `run.name` resumes.
    A signal saves and raises `Interrupted`. Failures are subclasses of `Error`.
    """
    check_arguments(make_task, valid, plan, cluster, run, callbacks)
    training = resolve(train, "training", plan)
    validation = {prefix: resolve(data, "validation") for prefix, data in validation_sets(valid).items()}

    name = run.name or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    store = RunStore(Location.parse(run.storage or home() / "runs") / name)
    destination = Destination.of(run) if run.track else None
    console = ConsoleReporter(
        plan, cluster, run, store.folder, destination.how_to_open() if destination else None
    )
    trackers = [Tracker(destination, store.folder, cluster, store.check_claim)] if destination else []
    session = Session(plan, cluster, run, store, Callbacks(callbacks), [console, *trackers])

    with console.showing(), session.signals.handled():
        try:
            session.check_early()
            with ExitStack() as stack:
                reason = _set_up(stack, session, make_task, training, validation).run()
        except StopNow:
            raise Interrupted(
                session.end("interrupted", f"interrupted by {session.signals.received}")
            ) from None
        except KeyboardInterrupt:
            session.end("aborted", "ended at once")
            raise
        except BaseException as error:
            session.end("superseded" if isinstance(error, SupersededError) else "failed", "failed")
            raise
        return session.end("finished", reason)


def load(make_task: Callable[[], TaskT], checkpoint: Any) -> TaskT:
    """The task with a checkpoint's weights, in eval mode on the CPU. It needs no cluster.

    `checkpoint` is a path or URI, an MLflow `runs:/` URI, or a `ray.train.Checkpoint`.
    """
    check_make_task(make_task, to_train=False)
    with ExitStack() as stack, naming_the_remedy():
        if hasattr(checkpoint, "as_directory"):
            checkpoint = stack.enter_context(checkpoint.as_directory())
        elif str(checkpoint).startswith("runs:/"):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            checkpoint = download(checkpoint, Destination.of(Run()), scratch)
        elif not isinstance(checkpoint, str | os.PathLike):
            raise CheckpointError(
                f"checkpoint is {checkpoint!r}. Pass Result.checkpoint, or Result.best_checkpoint where the "
                "run had validation data."
            )
        saved = open_checkpoint(Location.parse(checkpoint)).state()
        with blaming(lambda: "The task, while it was built and loaded,"):
            task = make_task().cpu()
            load_weights(task, saved)
    return task.eval()


def _set_up(
    stack: ExitStack,
    session: Session,
    make_task: Callable[[], Task],
    train: Source,
    valid: Mapping[str, Source],
) -> Driver:
    stack.enter_context(session.store.probing())
    start = _start_here if session.cluster.workers == 0 else _start_on_ray
    crew, feed, sets = start(stack, session, make_task, train, valid)
    session.facts["data.train"] = feed.fingerprint(crew.watch)
    for prefix, each in sets.items():
        check_not_empty(each.rows, "validation")
        session.facts[f"data.{prefix.rstrip('/')}"] = each.fingerprint()
    return Driver(session, crew, feed, {prefix: each.head() for prefix, each in sets.items()})


def _start_here(
    stack: ExitStack,
    session: Session,
    make_task: Callable[[], Task],
    train: Source,
    valid: Mapping[str, Source],
) -> tuple[Crew, Feed, dict[str, IndexedFeed]]:
    plan, device = session.plan, choose_device(session.cluster.device)
    stack.enter_context(borrowed_process(device))
    worker = Worker(make_task, plan, device, sharded=session.cluster.optimize == "sharded")
    crew = LocalCrew(worker, str(device))
    local = {prefix: source for prefix, source in valid.items() if not isinstance(source, RayDataset)}
    if isinstance(train, RayDataset) or len(local) < len(valid):
        from raytrainer._cluster.site import RaySite

        return crew, *RaySite(stack, session, train, valid).open_feeds(crew.watch)
    return crew, read_here(train, plan), {prefix: read_here(source, plan) for prefix, source in local.items()}


def _start_on_ray(
    stack: ExitStack,
    session: Session,
    make_task: Callable[[], Task],
    train: Source,
    valid: Mapping[str, Source],
) -> tuple[Crew, Feed, dict[str, IndexedFeed]]:
    from raytrainer._cluster.site import RaySite, pickle_task

    pickled = pickle_task(make_task)
    site = RaySite(stack, session, train, valid)
    placement = site.place()
    check_workers(session.plan, placement.most)
    warn_of_idle_workers(session.plan, placement.most)
    if placement.leaves_cpu:
        crew = site.start_crew(placement, pickled)
        return crew, *site.open_feeds(crew.watch)
    feeds = site.open_feeds(lambda: None)  # first, while Ray Data still finds a CPU
    return site.start_crew(placement, pickled), *feeds
