"""One step: forward and backward over micro-batches, agreement between workers, one update."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from raytrainer._core import codec
from raytrainer._core.errors import NonFiniteUpdateError, TaskError
from raytrainer._engine import losses
from raytrainer._engine.batches import StepRows, prefetched
from raytrainer._engine.buffers import is_running_statistic
from raytrainer._engine.losses import LOSS, Mean, Output, Scalar, Weights
from raytrainer._engine.metrics.metric_set import detach
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.owned_optimizers import laid_out_like
from raytrainer._engine.strategies.replicated.reduction import (
    Gradients,
    OverlappedReduction,
    Reduction,
    TreeReduction,
)
from raytrainer._engine.task import overrides

if TYPE_CHECKING:
    from raytrainer._engine.engine import Engine

_FROM_PLAN: Any = object()
_NORM_BLOCK = 4096


@dataclass(frozen=True)
class Update:
    """What `minimize` did. It is the same on every worker."""

    applied: bool
    loss: float
    grad_norm: float


@dataclass(frozen=True)
class StepSpec:
    """Where a step stands in the run."""

    index: int
    epoch: int
    undone: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The updates to leave out, by step index and call of `minimize`, each with the weight that it spoiled."""


@dataclass
class StepReport:
    rows: int
    means: list[tuple[str, Mean]] = field(default_factory=list)
    gauges: dict[str, float] = field(default_factory=dict)
    """Values that are not averaged: the gradient norm, and the learning rates that were used."""
    skips: list[str] = field(default_factory=list)
    summed: list[tuple[str, ...]] = field(default_factory=list)
    """The terms of each loss that is a sum of several."""
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    halt: bool | None = None
    """Whether the workers agreed to stop after this step. None until they have talked."""


@dataclass(frozen=True)
class _Agreement:
    means: dict[str, Mean]
    grad_norm: float
    used: set[str]
    changed_buffers: dict[str, Any]
    overflowed_buffers: list[str]
    written: set[str]


class Step:
    """What `Task.run_step` is given. `index` and `epoch` count the steps and epochs finished before this step."""

    def __init__(
        self,
        engine: "Engine",
        spec: StepSpec,
        rows: StepRows,
        report: StepReport,
        wants_halt: Callable[[], bool],
    ) -> None:
        self.index, self.epoch, self._undone = spec.index, spec.epoch, spec.undone
        self._engine, self._rows, self._report, self._wants_halt = engine, rows, report, wants_halt
        self._calls = 0
        self._batches: dict[int, Any] = {}
        self._weights = self._collate_and_weigh()
        self._totals = losses.total_weights(self._weights)
        self._first = next(
            (i for i, each in enumerate(self._weights) if not losses.is_weightless(each)), None
        )

    def minimize(
        self,
        loss_fn: Callable[[Any], Any],
        *,
        optimizers: str | Iterable[str] | None = None,
        name: str | None = None,
        clip_grad_norm: float | None = _FROM_PLAN,
    ) -> Update:
        """Take the gradient of `loss_fn` over the step's rows, and update the named optimizers (or all).

        `name` prefixes the metrics. A GAN calls this twice, on the same rows.
        """
        engine, report = self._engine, self._report
        prefix = f"{name}/" if name else ""
        slots = engine.optimizers.select(optimizers)
        exchange = engine.optimizers.exchange(slots)
        scale = engine.loss_scaler.loss_scale
        total = (TreeReduction if engine.plan.bitwise else OverlappedReduction)(exchange, self._rows.shares)

        engine.side_effects.leave_run_step()
        engine.side_effects.enter_forward_passes()
        scalars, uncounted = self._run_micro_batches(loss_fn, total, prefix)
        gradients = {s: laid_out_like(engine.optimizers.owned[s], g) for s, g in total.finish().items()}
        engine.clear_gradients()
        agreed = self._agree(exchange, total.used, gradients, scalars)
        engine.side_effects.judge(agreed.written, agreed.used)
        engine.stopwatch.lap("exchange")

        loss, grad_norm = agreed.means.get(LOSS), agreed.grad_norm / scale
        statistics = filter(is_running_statistic, agreed.overflowed_buffers)
        spoiled = min(statistics, default=self._undone.get((self.index, self._calls)))
        if objection := engine.loss_scaler.objection(
            self.index + 1, loss.value if loss else None, grad_norm, spoiled
        ):
            report.skips.append(objection)
        else:
            report.warnings += [
                f"The buffer {name} is no longer finite." for name in agreed.overflowed_buffers
            ]
            report.means += [(prefix + term, mean) for term, mean in agreed.means.items()]
            report.gauges |= {f"{prefix}grad_norm": grad_norm, **engine.optimizers.learning_rates(slots)}
            limit = engine.plan.clip_grad_norm if clip_grad_norm is _FROM_PLAN else clip_grad_norm
            factor = (1.0 if limit is None else min(1.0, limit / (grad_norm + 1e-6))) / scale
            gradients = {shard: g for shard, g in gradients.items() if shard.name in agreed.used}
            if factor != 1.0:
                for gradient in gradients.values():
                    gradient.mul_(factor)
            engine.optimizers.update(slots, gradients)
            self._check_update()
            self._count(prefix, uncounted)
            engine.stopwatch.lap("update")
            exchange.publish_weights(agreed.used)
            source = next(rank for rank, share in enumerate(self._rows.shares) if self._first in share)
            engine.buffers.commit(agreed.changed_buffers, source, engine.group, engine.device)
            engine.stopwatch.lap("exchange")

        self._calls += 1
        engine.reseed("step", self.index, self._calls)  # the workers' generators have parted ways
        engine.side_effects.enter_run_step()
        return Update(objection is None, loss.value if loss else math.nan, grad_norm)

    @contextmanager
    def full_parameters(self) -> Iterator[None]:
        """Inside, every weight is whole and current on every worker, as an EMA needs."""
        yield

    def _collate_and_weigh(self) -> list[Weights]:
        """The weights of all the step's micro-batches, since each one's part of the mean depends on them."""
        engine, rows = self._engine, self._rows
        mine = []
        for index, columns in rows.columns.items():
            batch, weights = engine.collate(columns, rows.sizes[index], "collate", self.index, index)
            self._batches[index] = batch
            mine.append(weights)
        engine.stopwatch.lap("data")
        if not overrides(type(engine.task), "loss_weight"):
            return [losses.read_weights(None, size) for size in rows.sizes]
        return [weights for share in engine.group.share(mine) for weights in share]

    def _run_micro_batches(
        self, loss_fn: Callable[[Any], Any], total: Reduction, prefix: str
    ) -> tuple[dict[int, dict[str, Scalar]], list[dict[str, Any]]]:
        """Returns their scalars, and the metric arguments that must wait until the update is certain."""
        engine = self._engine
        scalars: dict[int, dict[str, Scalar]] = {}
        uncounted = []
        engine.clear_gradients()
        engine.buffers.begin_step()
        for index, batch in zip(
            self._batches, prefetched(self._batches.values(), engine.device), strict=True
        ):
            engine.group.check_open()
            if losses.is_weightless(self._weights[index]):
                total.backward(None, index)
                continue
            engine.reseed("minimize", self.index, self._calls, index)
            with engine.autocast():
                returned = loss_fn(batch)
            output = Output.read(returned, engine.metric_templates, getattr(loss_fn, "__name__", "loss_fn"))
            loss = losses.weighted_loss(
                output, self._weights[index], self._totals, engine.loss_scaler.loss_scale
            )
            if not scalars and engine.has_gradients():
                raise TaskError(
                    "The loss function called backward(), so its gradient would count twice. Only return the loss."
                )
            if not scalars and len(output.minimized) > 1:
                self._report.summed.append(tuple(prefix + term for term in output.minimized))
            scalars[index] = losses.detached(output.scalars)
            engine.stopwatch.lap("forward")
            total.backward(loss, index)
            if engine.loss_scaler.may_skip or engine.plan.bitwise:
                uncounted.append(detach(output.metric_arguments))
            else:
                engine.train_metrics.update(prefix, output.metric_arguments)
            if index == self._first:
                engine.buffers.keep()
            engine.buffers.rewind()
            engine.stopwatch.lap("backward")
        return scalars, uncounted

    def _check_update(self) -> None:
        """No worker has room to undo an update, so the driver goes back and has this step leave it out."""
        engine = self._engine
        if engine.plan.on_nonfinite == "skip" and (
            spoiled := [name for share in engine.group.share(engine.spoiled_weights()) for name in share]
        ):
            raise NonFiniteUpdateError(self.index, self._calls, min(spoiled))

    def _count(self, prefix: str, micro_batches: list[dict[str, Any]]) -> None:
        engine = self._engine
        if engine.plan.bitwise and engine.metric_templates and engine.group.size > 1:
            # Rank 0 counts them all, in order: sums of the workers' sums would round differently.
            shares = engine.group.share_bytes(codec.dumps(micro_batches, "metric arguments"))
            micro_batches = [
                each for share in shares if engine.group.rank == 0 for each in codec.loads(share)
            ]
        for arguments in micro_batches:
            engine.train_metrics.update(prefix, engine.to_device(arguments))

    def _agree(
        self, exchange: Exchange, used: set[str], gradients: Gradients, scalars: dict[int, dict[str, Scalar]]
    ) -> _Agreement:
        """One round of small messages, and one wait for the device, before anyone updates."""
        engine, names = self._engine, list(exchange.parameters)
        norms, changes = [_norm(gradient) for gradient in gradients.values()], engine.buffers.changes()
        overflows, written = engine.buffers.overflows(), engine.side_effects.leave_forward_passes()
        terms = [value for micro_batch in scalars.values() for value in micro_batch.values()]
        with engine.group.awaiting_peers():  # NCCL's messages hold the host up only here
            floats = iter(losses.to_floats([*norms, *changes.values(), *overflows, *terms]))
        notes = engine.group.share(
            {
                "norms": [next(floats) for _ in norms],
                "buffers": {name: engine.buffers.kept_layout(name) for name in changes if next(floats)},
                "overflowed": engine.buffers.overflowed_names()
                if sum(next(floats) for _ in overflows)
                else [],
                "written": written,
                "scalars": [(i, {term: next(floats) for term in each}) for i, each in scalars.items()],
                "unused": [position for position, name in enumerate(names) if name not in used],
                "halt": self._wants_halt(),
            }
        )
        self._report.halt = any(note["halt"] for note in notes)
        unused = set.intersection(*(set(note["unused"]) for note in notes))
        records = [(values, self._weights[index]) for note in notes for index, values in note["scalars"]]
        means = losses.means_of(records, self._totals)
        if means and len(unused) == len(names):
            raise TaskError(
                f"The loss of step {self.index + 1} gave no parameter a gradient. Compute it from the "
                "optimizer's parameters, outside no_grad and without detach() or item(), and check that "
                "some have requires_grad=True."
            )
        return _Agreement(
            means,
            math.sqrt(losses.exact_sum([norm * norm for note in notes for norm in note["norms"]])),
            {name for position, name in enumerate(names) if position not in unused},
            {name: layout for note in notes for name, layout in note["buffers"].items()},
            [name for note in notes for name in note["overflowed"]],
            {name for note in notes for name in note["written"]},
        )


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    """In blocks: one float32 sum over 4M values is off by 1e-4, and differently for each way to slice it."""
    flat = (gradient.coalesce().values() if gradient.is_sparse else gradient).reshape(-1)
    wide = torch.promote_types(flat.dtype, torch.float32)
    if len(flat) <= 16 * _NORM_BLOCK:
        return torch.linalg.vector_norm(flat, dtype=wide)
    cut = len(flat) - len(flat) % _NORM_BLOCK
    blocks = torch.linalg.vector_norm(flat[:cut].view(-1, _NORM_BLOCK), dim=1, dtype=wide)
    return torch.linalg.vector_norm(torch.cat([blocks, flat[cut:].abs().to(blocks.dtype)]))
