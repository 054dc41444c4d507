"""Mirrors the run to MLflow from background threads.

Storage is the truth. Each kind of thing has a `Sender` of its own, which starts over from what MLflow really holds
after any failure. So an outage delays points but never loses or doubles one, and a refused upload delays none.
"""

import importlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from raytrainer._checkpoint.store import RunStore, SupersededError
from raytrainer._core.errors import CheckpointError
from raytrainer._core.result import Recovery, Result
from raytrainer._core.settings import Cluster, Run
from raytrainer._core.storage import Location
from raytrainer._driver.history import Point
from raytrainer._driver.reporter import Outcome, Reporter, RunInfo
from raytrainer._engine.profile import Profile
from raytrainer._tracking.mlflow.destination import (
    LOG_CHECKPOINTS_TAG,
    STORAGE_TAG,
    Destination,
    import_mlflow,
)
from raytrainer._tracking.mlflow.failures import FailureLog
from raytrainer._tracking.mlflow.mirror import CheckpointMirror
from raytrainer._tracking.mlflow.model import PackedTask
from raytrainer._tracking.mlflow.retries import limit_retries_on_this_thread
from raytrainer._tracking.mlflow.run import MOST_POINTS_PER_CALL, MlflowRun, is_bad_request
from raytrainer._tracking.mlflow.sender import Call, Sender
from raytrainer._tracking.mlflow.signature import LoggedColumns
from raytrainer._worker.model_columns import ModelColumns

log = logging.getLogger(__name__)

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "aborted": "KILLED"}
# The last flush gives up after this long without progress, plus the time that a slow upload would take.
_FLUSH_SECONDS, _ABORT_SECONDS, _SLOW_BYTES_PER_SECOND = 30.0, 0.5, 5e6
# Whoever sees FINISHED expects the last points to be there, so the status waits this long for stalled ones.
_STATUS_DELAY_SECONDS = 5.0
_QUIET_SECONDS = 10.0


class _StoppedError(Exception):
    """The run no longer waits for the call that raises this."""


class Tracker(Reporter):
    def __init__(
        self,
        destination: Destination,
        store: RunStore,
        cluster: Cluster,
        run: Run,
        model: PackedTask | None = None,
    ) -> None:
        self._destination, self._store, self._cluster, self._model = destination, store, cluster, model
        self._log_checkpoints = run.log_checkpoints
        self._identity: str | None = None
        self._history: deque[pa.RecordBatch] = deque()
        self._points: deque[Point] = deque()
        self._set_aside: dict[str, list[Point]] = {}
        """By key: the points of a batch that MLflow refused, and the later points of those keys."""
        self._kept: list[Location] = []
        self._mirror, self._columns = CheckpointMirror(store), LoggedColumns(None)
        self._failures = FailureLog(destination.uri, store.folder.name)
        self._senders = {
            what: Sender(what, self._connect, self._failures.note_failure)
            for what in ("status", "points", "params and tags", "files", "checkpoints", "model")
        }
        self._connecting = threading.Lock()

    def warm_up(self) -> None:
        with suppress(Exception):  # a sender meets it again, and reports it
            import_mlflow()
            if self._destination.database:
                importlib.import_module("mlflow.store.tracking.sqlalchemy_store")

    def started(self, opening: RunInfo) -> None:
        self._identity, params = opening.identity, _params(opening.facts)
        self._submit("status", lambda run: run.set_status("RUNNING"))
        self._submit("params and tags", lambda run: run.log_params(params, opening.step))
        self._set_tag(STORAGE_TAG, str(self._store.folder))
        self._set_tag(LOG_CHECKPOINTS_TAG, self._log_checkpoints)
        self._set_tag("raytrainer.workers", str(self._cluster.workers or opening.workers))
        self._set_tag("raytrainer.optimize", self._cluster.optimize)
        self._set_tag("raytrainer.device", opening.device)
        self._history += opening.history.to_batches(MOST_POINTS_PER_CALL)
        self.logged([])
        self.saved(opening.checkpoints)
        for sender in self._senders.values():
            sender.start()

    def logged(self, points: list[Point]) -> None:
        self._points += points
        self._submit("points", self._send_points)

    def saved(self, checkpoints: list[Location]) -> None:
        self._kept = checkpoints
        if self._log_checkpoints == "kept":
            self._copy_checkpoints(checkpoints)

    def regrouped(self, recoveries: tuple[Recovery, ...]) -> None:
        self._set_tag(f"raytrainer.recovery.{len(recoveries)}", json.dumps(asdict(recoveries[-1])))

    def profiled(self, profile: Profile, steps: int, trace: Location) -> None:
        self.attached(trace, "profile")

    def attached(self, file: Location, folder: str) -> None:
        """Upload one of the run's files to that artifact folder. It is read later, so it must stay in place."""
        self._submit("files", lambda run: run.artifacts.upload(file, folder), key=(folder, file.name))

    def sampled(self, columns: ModelColumns) -> None:
        self._columns = LoggedColumns(columns)

    def ended(self, outcome: Outcome, result: Result) -> None:
        try:
            if self._identity is not None and outcome in _STATUS:  # else the run is a newer driver's
                self._submit_last_uploads(outcome, result)
                self._flush(outcome)
                self._report_missing()
        finally:
            self._stop()
            self._store.release()

    def _submit(self, what: str, call: Call, key: Hashable = None) -> None:
        def unless_superseded(run: MlflowRun) -> None:
            self._check_claim()
            call(run)

        self._senders[what].submit(key, unless_superseded)
        if self._identity is not None:  # the first regrouping can come before the start
            self._senders[what].start()

    def _set_tag(self, key: str, value: str) -> None:
        self._submit("params and tags", lambda run: run.set_tag(key, value), key)

    def _copy_checkpoints(self, checkpoints: list[Location]) -> None:
        self._mirror.wanted = checkpoints
        if checkpoints:
            self._submit(
                "checkpoints",
                lambda run: self._mirror.update(run.artifacts, lambda: self._note_progress("checkpoints")),
            )

    def _submit_last_uploads(self, outcome: Outcome, result: Result) -> None:
        chosen = [each for each in self._kept if str(each) in (result.best_checkpoint, result.checkpoint)]
        if self._log_checkpoints == "best_and_last" and outcome != "aborted":
            self._copy_checkpoints(chosen)
        if (model := self._model) and chosen and outcome == "finished":
            best = chosen[0]  # the best is never newer than the last
            self._submit("model", lambda run: run.log_model(model, best, self._columns))

    def _connect(self) -> MlflowRun:
        with self._connecting:  # or two senders would each create the run
            limit_retries_on_this_thread()
            run = MlflowRun(self._destination, self._store.folder.name, str(self._identity), self.run_id)
            self.run_id = run.id
            return run

    def _send_points(self, run: MlflowRun) -> None:
        """Nothing leaves a queue until MLflow has it."""
        while self._history:
            self._send_or_set_aside(run, [Point(**row) for row in self._history[0].to_pylist()])
            self._history.popleft()
            self._note_progress("points")
        for left in range(len(self._points), 0, -MOST_POINTS_PER_CALL):
            batch = [self._points[index] for index in range(min(left, MOST_POINTS_PER_CALL))]
            self._send_or_set_aside(run, batch)
            for _ in batch:
                self._points.popleft()
            self._note_progress("points")
        self._send_key_by_key(run)

    def _send_or_set_aside(self, run: MlflowRun, points: list[Point]) -> None:
        """One refused key loses its whole batch, so it must not stay at the front of the queue."""
        try:
            run.log_points(point for point in points if point.key not in self._set_aside)
            unsent = [point for point in points if point.key in self._set_aside]
        except Exception as error:
            if not is_bad_request(error):
                raise
            unsent = points
        for point in unsent:
            self._set_aside.setdefault(point.key, []).append(point)

    def _send_key_by_key(self, run: MlflowRun) -> None:
        refusals = []
        for key, points in list(self._set_aside.items()):
            try:
                while points:
                    run.log_points(points[:MOST_POINTS_PER_CALL])
                    del points[:MOST_POINTS_PER_CALL]
                    self._note_progress("points")
                del self._set_aside[key]
            except Exception as error:
                if not is_bad_request(error):
                    raise
                refusals.append(f"it refuses the metric {key!r}: {error}")
        if refusals:
            raise ValueError(refusals[0])

    def _note_progress(self, what: str) -> None:
        """Called between the parts of a long call, which it ends if the run no longer waits."""
        if self._senders[what].stopped:
            raise _StoppedError
        self._senders[what].note_progress()

    def _check_claim(self) -> None:
        try:
            self._store.check_claim()
        except SupersededError:
            self._stop()
            raise

    def _stop(self) -> None:
        for sender in self._senders.values():
            sender.stop()

    def _flush(self, outcome: Outcome) -> None:
        senders, aborted = self._senders, outcome == "aborted"
        patience = _ABORT_SECONDS if aborted else _FLUSH_SECONDS
        for sender in senders.values():
            sender.hurry()
        slow = dict.fromkeys(["checkpoints", "model"], 0.0 if aborted else self._upload_seconds())
        began, told = time.monotonic(), False

        def wait_for(awaited: Iterable[str], seconds: float) -> None:
            nonlocal told
            while any(senders[what].is_worth_waiting_for(seconds, slow.get(what, 0.0)) for what in awaited):
                time.sleep(0.02)
                if not told and time.monotonic() - began > _QUIET_SECONDS:
                    told = True
                    log.warning("Waiting for MLflow to catch up.")

        wait_for(["points"], min(patience, _STATUS_DELAY_SECONDS))
        self._submit("status", lambda run: run.set_status(_STATUS[outcome]))
        wait_for(senders, patience)

    def _upload_seconds(self) -> float:
        """How long the largest upload would take on a slow link. The model is a single upload."""
        with suppress(CheckpointError):
            sizes = [(folder / name).size() or 0 for folder in self._kept[-1:] for name in folder.children()]
            return (sum(sizes) if self._model else max(sizes, default=0)) / _SLOW_BYTES_PER_SECOND
        return 0.0

    def _report_missing(self) -> None:
        if missing := [sender for sender in self._senders.values() if sender.busy and not sender.stopped]:
            urgent = self._senders["points"].busy or self._senders["status"].busy
            self._failures.note_missing(missing, urgent=urgent)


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
