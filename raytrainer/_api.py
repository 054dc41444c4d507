"""The public functions: `fit` and `load`."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from raytrainer._checkpoint.store import RunStore
from raytrainer._driver.blame import blaming
from raytrainer._driver.callbacks import Callback
from raytrainer._driver.origin import naming_the_remedy, open_checkpoint
from raytrainer._driver.result import Result
from raytrainer._engine.state import load_weights
from raytrainer._engine.task import Task
from raytrainer._errors import CheckpointError
from raytrainer._job import Job
from raytrainer._preflight import (
    check_make_task,
)
from raytrainer._settings import Cluster, Plan, Run
from raytrainer._storage import Location
from raytrainer._tracking.console import ConsoleReporter
from raytrainer._tracking.destination import Destination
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
    job = Job(make_task, train, valid, plan, cluster, run, callbacks)
    folder = job.folder()
    destination = Destination.of(run) if run.track else None
    store = RunStore(folder)
    console = ConsoleReporter(plan, cluster, run, folder, destination.how_to_open() if destination else None)
    trackers = [Tracker(destination, folder, cluster, store.check_claim)] if destination else []
    with console.showing():
        return job.carry_out(store, [console, *trackers])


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
