"""A replica that trains, for as long as its group lasts."""

from collections.abc import Callable

import torch

from raytrainer._engine.batches import StepRows
from raytrainer._engine.buckets import broadcast
from raytrainer._engine.buffers import Buffers
from raytrainer._engine.clock import Stopwatch
from raytrainer._engine.description import describe
from raytrainer._engine.group import Group
from raytrainer._engine.guard import Guard
from raytrainer._engine.metrics import MetricSet
from raytrainer._engine.optimizer_kinds import read_slots
from raytrainer._engine.optimizers import Optimizers
from raytrainer._engine.replica import Columns, Replica
from raytrainer._engine.step import Step, StepReport
from raytrainer._engine.task import Task
from raytrainer._settings import Plan


class Engine(Replica):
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
        super().__init__(task, plan, device, group, stopwatch)
        self.sharded = sharded
        self._materialize_lazy_modules(sample)
        self._parameters = list(task.parameters())
        self.buffers = Buffers(task)
        self.reseed("configure")
        slots = read_slots(task.configure_optimizers(total_steps), sharded)
        self.description = describe(task, slots)
        # Fused kernels round differently at the end of a slice, so bitwise runs own whole tensors.
        self.optimizers = Optimizers(task, slots, group, sharded=sharded, may_slice=not plan.bitwise)
        self.guard = Guard(plan.precision == "fp16", plan.on_nonfinite == "skip")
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
