"""The task's optimizers on one worker, holding state only for the shards that it owns."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from raytrainer._engine.exchange import Exchange
from raytrainer._engine.group import Group
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optimizer_kinds import DEFAULT_NAME, Slot, prefer_fused
from raytrainer._engine.owners import Ownable, Shard, assign_owners
from raytrainer._errors import TaskError

# Workers that own nothing advance their schedules without ever stepping.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before", module=__name__)


class Optimizers:
    """Non-owners keep `.grad` at None, so any optimizer builds state only where it should."""

    def __init__(
        self, task: nn.Module, slots: dict[str, Slot], group: Group, *, sharded: bool, may_slice: bool
    ) -> None:
        self.slots = slots
        self._group = group
        parameters = parameters_of(task)
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.members = {name: _members(slot, names) for name, slot in slots.items()}
        """For each optimizer, the names of its parameters."""
        held = set().union(*self.members.values())
        self._parameters = {name: parameter for name, parameter in parameters.items() if name in held}
        sparse = {
            id(module.weight)
            for module in task.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        self._sparse = {names[key] for key in sparse if key in names}
        ownables = [self._ownable(name, may_slice) for name in self._parameters]
        self._shards = assign_owners(ownables, group.size if sharded else 1)
        self.owned = {shard: self._stand_in(shard) for shard in self._shards if shard.owner == group.rank}
        """The tensor that the optimizers update for each shard owned here."""
        self._exchanges: dict[tuple[str, ...], Exchange] = {}
        for slot in slots.values():
            prefer_fused(slot.optimizer, sparse)
            self._restrict(slot, names)

    def parameter(self, name: str) -> nn.Parameter:
        return self._parameters[name]

    def select(self, names: str | Iterable[str] | None) -> list[Slot]:
        wanted = list(self.slots if names is None else [names] if isinstance(names, str) else names)
        if not wanted or not all(isinstance(name, str) and name in self.slots for name in wanted):
            raise TaskError(
                f"step.minimize got optimizers={names!r}. Name some of those that configure_optimizers "
                f"returned: {list(self.slots)}."
            )
        return [self.slots[name] for name in dict.fromkeys(wanted)]

    def exchange(self, slots: Sequence[Slot]) -> Exchange:
        """The exchange for what is trainable right now: a task may freeze and thaw between steps."""
        members = set().union(*(self.members[slot.name] for slot in slots))
        names = tuple(name for name, p in self._parameters.items() if p.requires_grad and name in members)
        if names not in self._exchanges:
            if len(self._exchanges) > 2 * len(self.slots):  # each holds receive buffers
                self._exchanges.clear()
            parameters = {name: self._parameters[name] for name in names}
            self._exchanges[names] = Exchange(self._group, parameters, self._shards, self._sparse)
        return self._exchanges[names]

    def learning_rates(self, slots: Sequence[Slot]) -> dict[str, float]:
        rates = {}
        for slot in slots:
            key = "lr" if slot.name == DEFAULT_NAME else f"lr/{slot.name}"
            for index, group in enumerate(slot.optimizer.param_groups):
                if group.get("lr") is not None:
                    rates[f"{key}/group{index}" if index else key] = float(group["lr"])
        return rates

    def update(self, slots: Sequence[Slot], gradients: Mapping[Shard, torch.Tensor]) -> None:
        for shard, gradient in gradients.items():
            target = self.owned[shard]
            if shard.rows is not None:  # the task may have assigned new data to the whole
                target.data = shard.of(self._parameters[shard.name].detach())
            target.grad = laid_out_like(target, gradient)
        names = {shard.name for shard in gradients}
        for slot in slots:
            if not names.isdisjoint(self.members[slot.name]):
                slot.optimizer.step()
        for shard in gradients:
            self.owned[shard].grad = None
        for slot in slots:
            slot.updates += 1
            self.tick(slot)

    def tick(self, slot: Slot) -> None:
        if slot.scheduler is not None and not slot.follows_validation:
            slot.scheduler.step()

    def observe(self, monitored: float) -> None:
        for slot in self.slots.values():
            if slot.follows_validation:
                slot.scheduler.step(monitored)

    def _ownable(self, name: str, may_slice: bool) -> Ownable:
        parameter = self._parameters[name]
        holders = [(n, slot) for n, slot in enumerate(self.slots.values()) if name in self.members[slot.name]]
        sliceable = (
            may_slice
            and parameter.is_contiguous()
            and name not in self._sparse
            and all(slot.shard_by == "element" for _, slot in holders)
        )
        pool = holders[0][0] + (0 if parameter.requires_grad else len(self.slots))
        return Ownable(name, tuple(parameter.shape), sliceable, pool)

    def _stand_in(self, shard: Shard) -> nn.Parameter:
        parameter = self._parameters[shard.name]
        return parameter if shard.rows is None else nn.Parameter(shard.of(parameter.detach()))

    def _restrict(self, slot: Slot, names: Mapping[int, str]) -> None:
        """Add the owned slices to their groups, and drop state made up front (Adagrad's) for the rest."""
        owned: dict[str, list[Shard]] = {}
        for shard in self.owned:
            owned.setdefault(shard.name, []).append(shard)
        state = slot.optimizer.state
        for group in slot.optimizer.param_groups:
            for parameter in list(group["params"]):
                initial = state.pop(parameter, None)
                for shard in owned.get(names[id(parameter)], []):
                    if shard.rows is not None:
                        group["params"].append(self.owned[shard])
                        group.get("param_names", []).append(shard.name)
                    if initial is not None:
                        state[self.owned[shard]] = {k: _cut(v, shard, parameter) for k, v in initial.items()}


def laid_out_like(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Fused kernels walk raw memory, so a channels-last weight needs a channels-last gradient and state."""
    if value.is_sparse or value.stride() == target.stride():
        return value
    return torch.empty_like(target, dtype=value.dtype, device=value.device).copy_(value)


def _cut(value: Any, shard: Shard, parameter: torch.Tensor) -> Any:
    if shard.rows is None or not isinstance(value, torch.Tensor):
        return value
    return (shard.of(value) if value.shape == parameter.shape else value).clone()


def _members(slot: Slot, names: Mapping[int, str]) -> set[str]:
    for parameter in slot.parameters:
        if id(parameter) not in names:
            raise TaskError(
                f"{type(slot.optimizer).__name__} holds a tensor of shape {tuple(parameter.shape)} that is "
                "not one of the task's parameters, so its updates would be lost. It may date from before "
                "the move to the device. Build the optimizer in configure_optimizers, from modules that "
                "are attributes of the task."
            )
    return {names[id(parameter)] for parameter in slot.parameters}
