"""One worker's replica of the task, for as long as its group lasts."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from raytrainer._engine import losses
from raytrainer._engine.batches import StepRows, move
from raytrainer._engine.buckets import broadcast
from raytrainer._engine.buffers import Buffers
from raytrainer._engine.clock import Stopwatch
from raytrainer._engine.description import describe
from raytrainer._engine.device import reseed
from raytrainer._engine.group import Group
from raytrainer._engine.guard import Guard
from raytrainer._engine.losses import Output, Weights
from raytrainer._engine.metrics import MetricSet, check_metrics
from raytrainer._engine.optimizer_kinds import read_slots
from raytrainer._engine.optimizers import Optimizers
from raytrainer._engine.step import Step, StepReport
from raytrainer._engine.task import Task, check_trainable, overrides
from raytrainer._settings import Plan

Columns = dict[str, np.ndarray]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def build_task(make_task: Callable[[], Task], plan: Plan, device: torch.device) -> Task:
    if plan.bitwise:
        torch.set_num_threads(1)  # kernels split their sums by thread, initializers' too
    reseed(device, plan.seed, "construct")
    task = make_task()
    check_trainable(type(task))
    task.place(device)
    return task


def warm_up(task: Task) -> None:
    """The first optimizer and the first metric import for seconds. A newcomer does that before it joins."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    task.configure_metrics()


class Engine:
    """All workers call `share_initial_weights`, `train_step` and `validate` together."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        device: torch.device,
        group: Group,
        *,
        sharded: bool,
        total_steps: int | None,
        sample: Callable[[], Columns],
        stopwatch: Stopwatch,
    ) -> None:
        self.task, self.plan, self.device, self.group, self.stopwatch = task, plan, device, group, stopwatch
        self._materialize_lazy_modules(sample)
        self._parameters = list(task.parameters())
        self.buffers = Buffers(task)
        self.reseed("configure")
        slots = read_slots(task.configure_optimizers(total_steps), sharded)
        self.description = describe(task, slots)
        # Fused kernels round differently at the end of a slice, so bitwise runs own whole tensors.
        self.optimizers = Optimizers(task, slots, group, sharded=sharded, may_slice=not plan.bitwise)
        self.guard = Guard(plan.precision == "fp16", plan.on_nonfinite == "skip")
        self.metric_templates = check_metrics(task.configure_metrics())
        self.train_metrics = MetricSet(self.metric_templates, device, group)
        task.train()

    def share_initial_weights(self) -> None:
        """A constructor may draw on randomness that no seed reaches."""
        broadcast(self.group, [*self._parameters, *self.task.buffers()], source=0)

    def train_step(self, index: int, rows: StepRows, wants_halt: Callable[[], bool]) -> StepReport:
        report = StepReport(sum(rows.sizes))
        step = Step(self, index, rows, report, wants_halt)
        self.reseed("step", index, 0)
        self.task.run_step(step)
        if report.halt is None:
            report.halt = any(self.group.share(wants_halt()))
        self.stopwatch.lap("update")
        report.seconds = self.stopwatch.read()
        return report

    @torch.no_grad()
    def validate(self, micro_batches: Iterable[tuple[int, int, Columns]]) -> dict[str, float]:
        """Score this worker's (index, rows, columns). Rank 0 gets the values over all workers' rows."""
        task, metrics = self.task, MetricSet(self.metric_templates, self.device, self.group)
        # Terms are summed only by compute_loss's rule: a sum of accuracies would pass for a loss.
        plain = not overrides(type(task), "validation_step")
        records = []
        task.eval()
        for index, rows, columns in micro_batches:
            self.group.check_open()
            batch, weights = self.collate(columns, rows, "validate", index)
            with self.autocast():
                returned = task.validation_step(self.to_device(batch))
            output = Output.read(
                returned, self.metric_templates, "compute_loss" if plain else "validation_step"
            )
            metrics.update("", output.metric_arguments)
            if self.plan.bitwise:
                metrics.set_aside()
            values = losses.to_floats(list(output.scalars.values()))
            records.append((dict(zip(output.scalars, values, strict=True)), weights))
            self.stopwatch.lap("validate")
        records = [record for share in self.group.share(records) for record in share]
        totals = losses.total_weights([weights for _, weights in records]) if plain else None
        scores = {
            term: mean.value for term, mean in losses.means_of(records, totals).items()
        } | metrics.compute()
        task.train()
        return scores

    def collate(self, columns: Columns, rows: int, *place: int | str) -> tuple[Any, Weights]:
        self.reseed(*place)
        batch = self.task.collate(columns)
        return batch, losses.read_weights(self.task.loss_weight(batch), rows)

    def reseed(self, *place: int | str) -> None:
        reseed(self.device, self.plan.seed, *place)

    def to_device(self, batch: Any) -> Any:
        return move(batch, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        precision = self.plan.precision
        return torch.autocast(self.device.type, _AUTOCAST[precision]) if precision else nullcontext()

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def _materialize_lazy_modules(self, sample: Callable[[], Columns]) -> None:
        task = self.task
        if any(map(torch.nn.parameter.is_lazy, [*task.parameters(), *task.buffers()])):
            self.reseed("materialize")
            task.eval()  # so that BatchNorm learns nothing from the sample
            task.validation_step(self.to_device(task.collate(sample())))
