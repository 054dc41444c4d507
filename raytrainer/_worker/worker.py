"""One worker: an engine, its loaders, and its part of every snapshot and checkpoint.

The same class runs in a Ray actor and in the calling process.
"""

import gc
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch

from raytrainer._checkpoint.format import Checkpoint, PartRecord, write_part
from raytrainer._checkpoint.parts import serialize
from raytrainer._comm.buffer_pool import BufferPool
from raytrainer._comm.group import Group, Rendezvous
from raytrainer._core.background import in_background
from raytrainer._core.device import is_gpu, peak_memory
from raytrainer._core.device_errors import diagnosing
from raytrainer._core.settings import Plan
from raytrainer._core.state import Changes
from raytrainer._core.storage import Location
from raytrainer._core.task_errors import as_task_error, missing_column_hint
from raytrainer._data.feed import View
from raytrainer._data.loader import Columns, Loader
from raytrainer._data.steps import cut, deal, micro_batches
from raytrainer._engine import state
from raytrainer._engine.batches import StepRows
from raytrainer._engine.engine import Engine
from raytrainer._engine.likely_mistakes import find_likely_mistakes
from raytrainer._engine.metrics.results import Scores
from raytrainer._engine.profile import Profile, profiling
from raytrainer._engine.replica import Replica, build_task
from raytrainer._engine.step import StepReport, StepSpec
from raytrainer._engine.stopwatch import Stopwatch
from raytrainer._engine.task import Task, check_trainable
from raytrainer._engine.weights import load_weights
from raytrainer._worker.activity import ActivityReporter
from raytrainer._worker.model_columns import ModelColumns, find_model_columns
from raytrainer._worker.snapshots import HeldSnapshot, SnapshotShelf

_TRAIN = ("train",)


@dataclass(frozen=True)
class StepRange:
    """A run of steps that the workers take without the driver."""

    number: int
    view: View
    step: int
    position: int
    most_steps: int | None = None
    profile: bool = False
    epoch: int = 0
    undone: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """See `StepSpec`."""


@dataclass(frozen=True)
class ProgressReport:
    reports: list[StepReport]
    """Rank 0's steps since the last pulse."""
    peak_memory: int


@dataclass(frozen=True)
class Heartbeat:
    progress: int = 0
    """Changes while the worker gets anywhere."""
    waits_for: Literal["data", "peers"] | None = None


class Worker:
    """`heartbeat`, `progress_report`, `halt`, `leave` and `receipts` may be called from other threads."""

    def __init__(
        self,
        make_task: Callable[[], Task],
        plan: Plan,
        device: torch.device,
        *,
        sharded: bool = False,
        address: str = "",
    ) -> None:
        self._make_task, self._plan, self._device = make_task, plan, device
        self._sharded, self._address = sharded, address
        self._group = Group()
        self._fresh_task: Task | None = None
        self._replica: Replica | None = None
        self._loaders = defaultdict[tuple[str, ...], Loader](Loader)
        self._spares = BufferPool()
        self._snapshots = SnapshotShelf(self._spares.lend)
        self._stopwatch = Stopwatch()
        self._reports: deque[StepReport] = deque()
        self._halted_span = self._left_generation = -1
        self._starved_at = -math.inf
        self._name, self._activity = "A worker", ActivityReporter("building the task")
        self._columns: Collection[str] = ()
        self._length_unknown = False
        self.receipts: Future[list[PartRecord]] = Future()

    @property
    def engine(self) -> Engine:
        assert isinstance(self._replica, Engine), "the worker has joined no group to train"
        return self._replica

    @contextmanager
    def as_task_error(self) -> Iterator[None]:
        with (
            as_task_error(lambda: f"{self._name}, {self._activity.doing},", self._hint),
            diagnosing(self._device, lambda: self._group.has_aborted_nccl),
        ):
            yield

    def prepare(self) -> None:
        """The slow part of joining, which needs no other worker."""
        self._fresh_task = self._build_task()
        self._fresh_task.configure_metrics()  # the first metric imports for seconds

    def warm(self, view: View) -> None:
        self._loaders[_TRAIN].warm(view)

    def join(self, at: Rendezvous, total_steps: int | None, head: View) -> dict[str, Any]:
        """Enter a new group with a task built afresh, as after a restart. Returns the task's description."""
        self._enter(at)
        if is_gpu(self._device):
            self._group.connect_gpus(self._device, all_to_all=self._plan.bitwise)
        else:
            self._group.share_memory(self._address)
        task, self._fresh_task = self._build_task() if self._fresh_task is None else self._fresh_task, None
        self._activity.report("setting the task up")
        self._length_unknown = total_steps is None
        self._replica = Engine(
            task,
            self._plan,
            self._device,
            self._group,
            sharded=self._sharded,
            total_steps=total_steps,
            sample=lambda: self._sample(head),
            stopwatch=self._stopwatch,
        )
        self._length_unknown = False
        return self.engine.description

    def leave(self, generation: int = -1) -> None:
        """Leave the current group, and that of `generation` too if this call has overtaken its `join`."""
        self._left_generation = max(self._left_generation, generation)
        self._group.close()

    def close_loaders(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def start_afresh(self, initial_weights: Checkpoint | None, exact: bool) -> list[str]:
        """Returns warnings about the task."""
        self.engine.share_initial_weights()
        if initial_weights:
            load_weights(self.engine.task, initial_weights.state(), strict=exact)
        state.check_savable(self.engine)
        return find_likely_mistakes(
            self.engine.task, self.engine.metric_templates, self.engine.optimizers.slots
        )

    def load_checkpoint(self, checkpoint: Checkpoint, changes: Changes) -> None:
        self._activity.report("loading a checkpoint")
        if changes.names:
            self.engine.share_initial_weights()  # for what the checkpoint lacks
        state.restore(self.engine, checkpoint.state(), changes)

    def load_snapshot(self, snapshot: HeldSnapshot) -> None:
        self._activity.report("loading a snapshot")
        state.restore(self.engine, self._snapshots.open(snapshot, self._group), Changes())

    def train(self, span: StepRange, after_step: Callable[[], bool] = lambda: False) -> Profile | None:
        """Take the span's steps, or fewer if all agree to halt or `after_step` says so."""
        group, engine = self._group, self.engine
        mine = (parts[index] for parts, shares in self._layouts(span) for index in shares[group.rank])
        watching = profiling(engine.task, self._device) if span.profile and group.rank == 0 else nullcontext()
        if group.size > 1:
            self._loaders[_TRAIN].warm_soon(span.view)
        self._stopwatch.restart()
        with self._reading(_TRAIN, span.view, mine) as loaded, watching as profile:
            for step, (parts, shares) in enumerate(self._layouts(span), span.step):
                own = [parts[index] for index in shares[group.rank]]
                self._activity.report(f"in step {step + 1}", span.view, own)
                rows = StepRows(tuple(map(len, parts)), shares, {i: next(loaded) for i in shares[group.rank]})
                spec = StepSpec(step, span.epoch, span.undone)
                report = engine.train_step(spec, rows, lambda: self._halted_span == span.number)
                if engine.side_effects.thorough:
                    report.warnings += state.check_savable(engine)
                if group.rank == 0:
                    self._reports.append(report)
                if after_step() or report.halt:
                    break
                self._stopwatch.restart()
        return profile

    def train_metrics(self, reset: bool) -> Scores:
        self._activity.report("computing metrics")
        values = self.engine.train_metrics.compute()
        if reset:
            self.engine.train_metrics.reset()
        return values

    def validate(self, name: str, view: View) -> Scores:
        assert self._replica, "the worker has joined no group"
        self._activity.report("validating")
        spans = list(cut(range(view.stop), self._plan.micro_batch_size or self._plan.batch_size))
        share = deal(len(spans), self._group.size)[self._group.rank]

        def announced(loaded: Iterator[Columns]) -> Iterator[tuple[int, int, Columns]]:
            for index in share:
                self._activity.report("validating", view, [spans[index]])
                yield index, len(spans[index]), next(loaded)

        with self._reading(("valid", name), view, spans[share.start : share.stop]) as loaded:
            return self._replica.validate(announced(loaded))

    def model_columns(self, head: View) -> ModelColumns | None:
        self._activity.report("predicting the first training rows")
        return find_model_columns(self.engine, self._sample(head)) if self._group.rank == 0 else None

    def observe(self, monitored: float) -> None:
        self.engine.optimizers.observe(monitored)

    def take_snapshot(self, number: int, keepers: Sequence[int | None]) -> None:
        self._activity.report("saving its state")
        self._snapshots.add(number, self._copy_part(), self._group, keepers)

    def keep_snapshot(self, number: int | None) -> None:
        self._snapshots.keep_only(number)
        if number is None:
            self._spares.drop()

    def snapshot_parts(self, number: int) -> list[int]:
        return self._snapshots.held(number)

    def begin_save(self, folder: Location, snapshot: HeldSnapshot | None) -> None:
        """Training stalls for one copy of this worker's part. `receipts` resolves once it is written.

        A snapshot's parts are already a checkpoint's files, so they are written as they are.
        """
        self._activity.report("saving its state")
        if snapshot is None:
            state.check_replicas(self.engine)
        rank = self._group.rank
        parts = self._snapshots.served_by(rank, snapshot) if snapshot else {rank: self._copy_part()}
        self.receipts = in_background(lambda: [write_part(folder, *part) for part in parts.items()])

    def halt(self, span: int) -> None:
        self._halted_span = span

    def heartbeat(self) -> Heartbeat:
        progress, starved = (
            self._stopwatch.laps + self._group.arrivals,
            time.monotonic() - self._starved_at < 1,
        )
        return Heartbeat(progress, "peers" if self._group.waiting else "data" if starved else None)

    def progress_report(self) -> ProgressReport:
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        return ProgressReport(reports, peak_memory(self._device))

    def _copy_part(self) -> memoryview:
        with state.captured(self.engine) as part:
            return serialize(part, self._spares.lend)

    def _enter(self, at: Rendezvous) -> None:
        self.leave()
        self._reports.clear()
        self._name, self._activity = f"The worker of rank {at.rank}", ActivityReporter("joining its group")
        if is_gpu(self._device):  # what an abort has broken must show now, or the task would be blamed for it
            torch.accelerator.synchronize(self._device)
        self._free_replica()
        self._group = Group(at.rank, at.size)
        if at.generation <= self._left_generation:
            self.leave()
        self._group.connect(at, self._address)
        self._activity.connect(at)

    def _free_replica(self) -> None:
        """Before NCCL and the next task ask for memory. A collection is slow, so only where it is needed."""
        # A worker that only evaluates keeps its task from group to group.
        if self._replica is not None and self._replica.task is not self._fresh_task:
            weights = list(map(weakref.ref, self._replica.task.parameters()))
            self._replica = None
            # `model.compile()`, for one, makes a reference cycle.
            if any(weight() is not None for weight in weights):
                gc.collect()

    def _build_task(self) -> Task:
        self._activity.report("building the task")
        task = build_task(self._make_task, self._plan, self._device)
        check_trainable(type(task))
        return task

    def _layouts(self, span: StepRange) -> Iterator[tuple[list[range], tuple[range, ...]]]:
        """For each step: its micro-batches' positions, and each rank's share of them."""
        for step in islice(cut(range(span.position, span.view.stop), self._plan.batch_size), span.most_steps):
            parts = micro_batches(step, self._plan)
            yield parts, deal(len(parts), self._group.size)

    def _reading(
        self, split: tuple[str, ...], view: View, spans: Iterable[range]
    ) -> closing[Generator[Columns, None, None]]:
        def waiting() -> None:
            self._group.check_open()
            self._starved_at = time.monotonic()

        def noting_columns() -> Generator[Columns, None, None]:
            for columns in self._loaders[split].read(view, spans, waiting):
                self._columns = list(columns)
                yield columns

        return closing(noting_columns())

    def _sample(self, head: View) -> Columns:
        rows = range(min(head.stop, self._plan.micro_batch_size or self._plan.batch_size))
        with self._reading(("head",), head, [rows]) as loaded:
            return next(loaded)

    def _hint(self, error: Exception) -> str | None:
        if self._length_unknown and "None" in str(error):
            return (
                "total_steps is None, since a lazy data set's length is unknown. Set Plan.steps, or pass "
                "dataset.materialize()."
            )
        return missing_column_hint(error, self._columns)
