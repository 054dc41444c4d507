"""A replica that trains, for as long as its group lasts."""

from collections.abc import Callable, Iterable

import torch
from torch.optim.lr_scheduler import LRScheduler

from raytrainer._comm.buckets import broadcast
from raytrainer._comm.group import Group
from raytrainer._core.settings import Plan
from raytrainer._engine.batches import StepRows
from raytrainer._engine.buffers import Buffers
from raytrainer._engine.checksums import not_finite
from raytrainer._engine.description import describe
from raytrainer._engine.introspection import is_dense
from raytrainer._engine.loss_scaler import LossScaler
from raytrainer._engine.metrics.metric_set import MetricSet
from raytrainer._engine.metrics.results import Scores
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optim.named import read_optimizers
from raytrainer._engine.optim.schedulers import ScheduleCheck
from raytrainer._engine.replica import Columns, Replica
from raytrainer._engine.side_effects import SideEffects
from raytrainer._engine.step import Step, StepReport, StepSpec
from raytrainer._engine.stopwatch import Stopwatch
from raytrainer._engine.strategies.replicated.owned_optimizers import OwnedOptimizers
from raytrainer._engine.task import Task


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
        slots = read_optimizers(task.configure_optimizers(total_steps), sharded)
        self.description = describe(task, slots)
        # Fused kernels round differently at the end of a slice, so bitwise runs own whole tensors.
        self.optimizers = OwnedOptimizers(task, slots, group, sharded=sharded, may_slice=not plan.bitwise)
        self.loss_scaler = LossScaler(plan.precision == "fp16", plan.on_nonfinite == "skip")
        self.train_metrics = MetricSet(self.metric_templates, device, group)
        self.side_effects = SideEffects(task, group)
        self._schedule_checks = [
            ScheduleCheck(slot.scheduler, plan.epochs, total_steps)
            for slot in slots.values()
            if isinstance(slot.scheduler, LRScheduler)
            and slot.interval == "step"
            and not slot.follows_validation
        ]
        self._never_finite: set[str] | None = None
        task.train()
        self.optimizers.start_training(slots.values())

    def share_initial_weights(self) -> None:
        """A constructor may draw on randomness that no seed reaches."""
        broadcast(self.group, list(filter(is_dense, [*self._parameters, *self.task.buffers()])), source=0)

    def train_step(self, spec: StepSpec, rows: StepRows, wants_halt: Callable[[], bool]) -> StepReport:
        if self._never_finite is None:  # a mask may be a parameter that holds infinities
            self._never_finite = set(not_finite(parameters_of(self.task), self.group))
        for slot in self.optimizers.slots.values():
            slot.advance_to(epochs=spec.epoch)
        report = StepReport(sum(rows.sizes))
        step = Step(self, spec, rows, report, wants_halt)
        self.reseed("step", spec.index, 0)
        self.side_effects.begin_step()
        self.side_effects.enter_run_step()
        self.task.run_step(step)
        self.side_effects.leave_run_step()
        report.warnings += self._warnings(spec)
        if report.halt is None:
            report.halt = any(self.group.share(wants_halt()))
        self.stopwatch.lap("update")
        report.seconds = self.stopwatch.read()
        return report

    def validate(self, micro_batches: Iterable[tuple[int, int, Columns]]) -> Scores:
        with self.optimizers.evaluating():
            return super().validate(micro_batches)

    def spoiled_weights(self) -> list[str]:
        """The parameters that training has left not finite, as far as this worker owns them."""
        if self._never_finite is None:
            return []
        shards = [shard for shard in self.optimizers.owned if shard.name not in self._never_finite]
        weights = {shard: shard.of(self.optimizers.parameter(shard.name).detach()) for shard in shards}
        return [shard.name for shard in not_finite(weights, self.group)]

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _warnings(self, spec: StepSpec) -> list[str]:
        if not self.side_effects.thorough:
            return self.side_effects.warnings
        of_schedules = filter(
            None, [check.warning(spec.index, spec.epoch) for check in self._schedule_checks]
        )
        return [*self.side_effects.warnings, *self.optimizers.warnings(), *of_schedules]

    @torch.no_grad()
    def _materialize_lazy_modules(self, sample: Callable[[], Columns]) -> None:
        task = self.task
        if any(map(torch.nn.parameter.is_lazy, [*task.parameters(), *task.buffers()])):
            self.reseed("materialize")
            task.eval()  # so that BatchNorm learns nothing from the sample
            task.validation_step(self.to_device(task.collate(sample())))
