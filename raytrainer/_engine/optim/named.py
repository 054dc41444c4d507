"""Reads what `configure_optimizers` returns, and knows how each optimizer may be split."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import optim

from raytrainer._core.device import is_gpu
from raytrainer._core.errors import ConfigError, TaskError
from raytrainer._engine.optim import schedulers

DEFAULT_NAME = "default"

_BY_ELEMENT = {
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
}
# Slicing a tensor would silently change these optimizers' result.
_BY_TENSOR = {optim.Adafactor, optim.Muon, optim.SparseAdam}


@dataclass
class NamedOptimizer:
    """One named optimizer with its schedule."""

    name: str
    optimizer: optim.Optimizer
    scheduler: Any
    interval: str = "step"
    updates: int = 0
    epochs: int = 0
    """The finished epochs for which the scheduler has ticked."""
    counters: set[str] = field(default_factory=set)
    """The entries of its parameter groups that the optimizer's own `step` changes."""

    @property
    def follows_validation(self) -> bool:
        return schedulers.follows_validation(self.scheduler)

    @property
    def is_builtin(self) -> bool:
        return type(self.optimizer) in _BY_ELEMENT | _BY_TENSOR

    @property
    def has_modes(self) -> bool:
        """Whether it trains other weights than it evaluates, as a schedule-free optimizer does."""
        return all(callable(getattr(self.optimizer, method, None)) for method in ("train", "eval"))

    @property
    def parameters(self) -> list[Any]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def shard_by(self) -> str | None:
        """The smallest unit that it updates independently, if known. A subclass doesn't inherit torch's answer."""
        kind = type(self.optimizer)
        known = "element" if kind in _BY_ELEMENT else "tensor" if kind in _BY_TENSOR else None
        return getattr(self.optimizer, "shard_by", known)

    def check_shardable(self) -> None:
        if self.shard_by not in ("element", "tensor"):
            kind = type(self.optimizer).__name__
            raise ConfigError(
                f"{kind} can't be sharded safely: it may couple its tensors, and sharding would then "
                "change its result. Use Cluster(optimize='main'). Or, if it updates each tensor independently "
                f"and skips those without a gradient, declare that with `{kind}.shard_by = 'tensor'`."
            )

    def check_offloadable(self) -> None:
        if self.shard_by not in ("element", "tensor"):
            kind = type(self.optimizer).__name__
            raise ConfigError(
                f"{kind} can't be offloaded safely: it may couple its tensors, and updating them piece by piece "
                "would then change its result. Turn offload_optimizer off. Or, if it updates each tensor "
                f"independently and skips those without a gradient, declare that with `{kind}.shard_by = 'tensor'`."
            )

    def advance_to(self, *, updates: int = 0, epochs: int = 0) -> None:
        """Tick the scheduler up to these counts."""
        while self.updates < updates:
            self.updates += 1
            schedulers.tick(self.scheduler, self.interval, "step", self.updates)
        while self.epochs < epochs:
            self.epochs += 1
            schedulers.tick(self.scheduler, self.interval, "epoch", self.epochs)


def read_optimizers(returned: Any) -> dict[str, NamedOptimizer]:
    entries = returned if isinstance(returned, Mapping) and returned else {DEFAULT_NAME: returned}
    return {str(name): _read_entry(str(name), entry) for name, entry in entries.items()}


def select_optimizers(
    optimizers: Mapping[str, NamedOptimizer], names: str | Iterable[str] | None
) -> list[NamedOptimizer]:
    """The optimizers that a call of `step.minimize` names, or all of them."""
    wanted = list(optimizers if names is None else [names] if isinstance(names, str) else names)
    if not wanted or not all(isinstance(name, str) and name in optimizers for name in wanted):
        raise TaskError(
            f"step.minimize got optimizers={names!r}. Name some of those that configure_optimizers "
            f"returned: {list(optimizers)}."
        )
    return [optimizers[name] for name in dict.fromkeys(wanted)]


def learning_rates(optimizers: Iterable[NamedOptimizer]) -> dict[str, float]:
    """Each parameter group's rate, by the name under which it is logged."""
    rates = {}
    for named in optimizers:
        key = "lr" if named.name == DEFAULT_NAME else f"lr/{named.name}"
        for index, group in enumerate(named.optimizer.param_groups):
            if group.get("lr") is not None:
                rates[f"{key}/group{index}" if index else key] = float(group["lr"])
    return rates


def _read_entry(name: str, entry: Any) -> NamedOptimizer:
    parts = entry if isinstance(entry, tuple | list) and len(entry) in (2, 3) else (entry, None)
    optimizer, scheduler, interval = (*parts, "step")[:3]
    if not isinstance(optimizer, optim.Optimizer) or isinstance(scheduler, optim.Optimizer):
        raise TaskError(
            f"configure_optimizers returned {type(entry).__name__} where an optimizer belongs. Return an "
            'optimizer, (optimizer, scheduler), (optimizer, scheduler, "epoch"), or a dict of those by name.'
        )
    if interval not in schedulers.INTERVALS:
        raise TaskError(
            f"configure_optimizers returned {interval!r} after a scheduler. Say when the scheduler ticks: "
            '"epoch" or "step".'
        )
    _check_needs_no_closure(type(optimizer))
    if scheduler is not None:
        schedulers.check_scheduler(scheduler, optimizer)
    return NamedOptimizer(name, optimizer, scheduler, interval)


def _check_needs_no_closure(kind: type[optim.Optimizer]) -> None:
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(
            f"{kind.__name__} evaluates the loss again inside its step, which neither optimizer mode can "
            "serve. Use an optimizer that needs one gradient a step, such as AdamW or SGD."
        )


def prefer_fused(optimizer: optim.Optimizer, sparse: set[int]) -> None:
    """Pick Adam's fused kernel where the user made no choice. Fused SGD fails on late gradients."""
    if type(optimizer) not in (optim.Adam, optim.AdamW):
        return
    for group in optimizer.param_groups:
        unset = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if unset and all(
            p.is_floating_point()
            and p.is_contiguous()
            and (p.is_cpu or is_gpu(p.device))
            and id(p) not in sparse
            for p in group["params"]
        ):
            group["fused"] = True
