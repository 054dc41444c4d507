"""Mirrors the run to MLflow from a thread of its own.

Storage is the truth. The thread works towards the latest state that it was told of, and starts over
from what MLflow really holds after any failure, so an outage delays points but never loses or doubles one.
"""

import importlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa

from raytrainer._checkpoint.format import MANIFEST
from raytrainer._checkpoint.store import RunStore, SupersededError
from raytrainer._driver.history import Point
from raytrainer._driver.reporter import Opening, Outcome, Reporter
from raytrainer._driver.result import Recovery, Result
from raytrainer._engine.profile import Profile
from raytrainer._errors import CheckpointError
from raytrainer._secrets import redact
from raytrainer._settings import Cluster
from raytrainer._storage import Location
from raytrainer._tracking.destination import Destination, import_mlflow
from raytrainer._tracking.mlflow_run import MOST_POINTS_PER_CALL, MlflowRun
from raytrainer._tracking.model import PackedTask

log = logging.getLogger(__name__)

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "aborted": "KILLED"}
_BATCH_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 15.0
# The last flush gives up after this long without progress, plus the time that a slow upload would take.
_FLUSH_SECONDS, _ABORT_SECONDS, _SLOW_BYTES_PER_SECOND = 30.0, 0.5, 5e6
# Only so many uploads of the model get that time anew, or a server that refuses it would keep the run from ending.
_MODEL_TRIES = 3


class Tracker(Reporter):
    def __init__(
        self, destination: Destination, store: RunStore, cluster: Cluster, model: PackedTask | None = None
    ) -> None:
        self._destination, self._cluster, self._model = destination, cluster, model
        self._store, self._folder = store, store.folder
        self._model_checkpoint: Location | None = None
        self._points: deque[Point] = deque()
        self._chores: deque[Callable[[MlflowRun], None]] = deque()
        self._checkpoints: list[Location] = []
        self._status: str | None = None
        self._wake, self._abandoned = threading.Event(), False
        self._last_success = time.monotonic()
        self._failures = 0
        self._thread: threading.Thread | None = None

    def warm_up(self) -> None:
        with suppress(Exception):  # the thread meets it again, and reports it
            import_mlflow()
            if self._destination.database:
                importlib.import_module("mlflow.store.tracking.sqlalchemy_store")

    def started(self, opening: Opening) -> None:
        params = _params(opening.facts)
        tags = {
            "raytrainer.storage": str(self._folder),
            "raytrainer.workers": str(self._cluster.workers or opening.workers),
            "raytrainer.optimize": self._cluster.optimize,
            "raytrainer.device": opening.device,
        }
        self._chores += [
            lambda run: run.set_status("RUNNING"),
            lambda run: run.log_params(params, opening.step),
            lambda run: run.set_tags(tags),
        ]
        for batch in opening.history.to_batches(MOST_POINTS_PER_CALL):
            self._chores.append(partial(_log_batch, batch))
        self._checkpoints = opening.checkpoints
        self._thread = threading.Thread(
            target=self._work, args=(opening.identity,), name="raytrainer-mlflow", daemon=True
        )
        self._thread.start()

    def logged(self, points: list[Point]) -> None:
        self._points += points

    def saved(self, checkpoints: list[Location]) -> None:
        self._checkpoints = checkpoints

    def regrouped(self, recoveries: tuple[Recovery, ...]) -> None:
        text = json.dumps(asdict(recoveries[-1]))
        self._chores.append(lambda run: run.set_tags({f"raytrainer.recovery.{len(recoveries)}": text}))

    def profiled(self, profile: Profile, steps: int, trace: Location) -> None:
        self._chores.append(lambda run: run.artifacts.upload(trace, "profile"))

    def ended(self, outcome: Outcome, result: Result) -> None:
        if self._thread is None:
            return
        if outcome == "finished":
            chosen = result.best_checkpoint or result.checkpoint
            self._model_checkpoint = next((each for each in self._checkpoints if str(each) == chosen), None)
        self._status = _STATUS.get(outcome)
        self._abandoned = self._status is None  # the run belongs to the newer driver
        self._last_success, self._failures = time.monotonic(), min(self._failures, 1)
        self._wake.set()
        try:
            self._flush(self._thread, _ABORT_SECONDS if outcome == "aborted" else self._patience())
        finally:
            self._abandoned = True
            self._store.release()

    def _flush(self, thread: threading.Thread, patience: float) -> None:
        began, told = time.monotonic(), False
        while not self._abandoned and thread.is_alive() and time.monotonic() - self._last_success < patience:
            thread.join(0.1)
            if not told and time.monotonic() - began > 10:
                told = True
                log.warning("Waiting for MLflow to catch up.")
        if thread.is_alive() and not self._abandoned:
            log.warning(
                "MLflow at %s has not got all of the run. Nothing is lost: running it again under the name %r "
                "sends the rest.",
                redact(self._destination.uri),
                self._folder.name,
            )

    def _patience(self) -> float:
        if self.run_id is None or self._failures:
            return _FLUSH_SECONDS
        with suppress(CheckpointError):
            sizes = [
                (folder / name).size() or 0 for folder in self._checkpoints[-1:] for name in folder.children()
            ]
            largest_upload = sum(sizes) if self._model else max(sizes, default=0)
            return _FLUSH_SECONDS + largest_upload / _SLOW_BYTES_PER_SECOND
        return _FLUSH_SECONDS

    def _work(self, identity: str) -> None:
        run = None
        while not self._abandoned:
            status = self._status  # read first: whatever was reported before the end is then sent below
            try:
                run = run or MlflowRun(self._destination, self._folder.name, identity)
                self.run_id = run.id
                self._send(run)
                if status:  # before the uploads, which may take long or keep failing
                    run.set_status(status)
                self._mirror(run)
                if status:
                    if self._model and self._model_checkpoint:
                        if self._failures < _MODEL_TRIES:
                            self._last_success = time.monotonic()
                        run.log_model(self._model, self._model_checkpoint)
                    return
                self._failures = 0
            except SupersededError:
                return
            except Exception as error:
                run, self._failures = None, self._failures + 1
                if self._failures == 1:
                    message = redact(f"{self._destination.uri}: {type(error).__name__}: {error}")[:500]
                    log.warning("MLflow is falling behind, and will catch up when it can. %s", message)
            self._wake.wait(min(_BATCH_SECONDS * max(1, self._failures), _LONGEST_RETRY_SECONDS))
            self._wake.clear()

    def _mirror(self, run: MlflowRun) -> None:
        def after_a_file() -> None:
            self._last_success = time.monotonic()
            self._send(run)

        while (kept := self._checkpoints) and not self._abandoned:
            missing = [folder for folder in kept if folder.name not in run.artifacts.whole_checkpoints()]
            for folder in missing[-1:]:  # the newest, so that a slow server skips the others
                try:
                    with self._store.holding(folder.name):
                        run.artifacts.upload_checkpoint(folder, after_a_file)
                except (CheckpointError, OSError):
                    if (folder / MANIFEST).exists():
                        raise
                    return  # retention was quicker, so a newer checkpoint is on its way
            run.artifacts.prune([folder.name for folder in kept])
            if not missing:
                return

    def _send(self, run: MlflowRun) -> None:
        """Nothing leaves a queue until MLflow has it."""
        self._store.check_claim()
        while self._chores and not self._abandoned:
            self._chores[0](run)
            self._chores.popleft()
            self._last_success = time.monotonic()
        for _ in range(-(-len(self._points) // MOST_POINTS_PER_CALL)):
            batch = [self._points[index] for index in range(min(len(self._points), MOST_POINTS_PER_CALL))]
            run.log_points(batch)
            for _ in batch:
                self._points.popleft()
            self._last_success = time.monotonic()


def _log_batch(batch: pa.RecordBatch, run: MlflowRun) -> None:
    run.log_points(Point(**row) for row in batch.to_pylist())


def _params(facts: dict[str, Any]) -> dict[str, str]:
    """The plan, the user's params, the optimizers' settings and the data's size."""
    params = {}
    for key, value in facts.items():
        if key.startswith("data."):
            params[f"{key}.rows"] = str(value.get("rows", "streamed"))
        elif isinstance(value, dict) and not key.startswith("model."):
            params |= {f"{key}.{name}": str(each) for name, each in value.items() if not name.startswith("_")}
        elif not key.startswith("model."):
            params[key.removeprefix("params.")] = str(value)
    return params
