"""The task's optimizers on one worker, holding state only for the shards that it owns."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from raytrainer._comm.buckets import make_buckets, publish
from raytrainer._comm.group import Group
from raytrainer._core.errors import TaskError
from raytrainer._engine.introspection import AttributeWatch, is_scalar
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optim.named import DEFAULT_NAME, NamedOptimizer, prefer_fused
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.owners import Ownable, Shard, assign_owners

# Workers that own nothing advance their schedules without ever stepping.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before", module="raytrainer")
_SAVED_ANYWAY = frozenset({"state", "param_groups", "defaults"})


class OwnedOptimizers:
    """Non-owners keep `.grad` at None, so any optimizer builds state only where it should."""

    def __init__(
        self,
        task: nn.Module,
        slots: dict[str, NamedOptimizer],
        group: Group,
        *,
        sharded: bool,
        may_slice: bool,
    ) -> None:
        self.slots = slots
        self._group, self._may_own = group, sharded or group.rank == 0
        parameters = parameters_of(task)
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.members = {name: _members(slot, names) for name, slot in slots.items()}
        """For each optimizer, the names of its parameters."""
        held = set().union(*self.members.values())
        self._parameters = {name: parameter for name, parameter in parameters.items() if name in held}
        sparse = _sparse_weights(task, slots.values())
        self._sparse = {names[key] for key in sparse if key in names}
        ownables = [self._ownable(name, may_slice) for name in self._parameters]
        self._shards = assign_owners(ownables, group.size if sharded else 1)
        self.owned = {shard: self._stand_in(shard) for shard in self._shards if shard.owner == group.rank}
        """The tensor that the optimizers update for each shard owned here."""
        self._exchanges: dict[tuple[str, ...], Exchange] = {}
        for slot in slots.values():
            prefer_fused(slot.optimizer, sparse)
            self._restrict(slot, names)
        self._group_sizes = {name: _group_sizes(slot) for name, slot in slots.items()}
        self._watches = {
            name: AttributeWatch(slot.optimizer, _SAVED_ANYWAY, saved=names.keys())
            for name, slot in slots.items()
        }

    def parameter(self, name: str) -> nn.Parameter:
        return self._parameters[name]

    def select(self, names: str | Iterable[str] | None) -> list[NamedOptimizer]:
        wanted = list(self.slots if names is None else [names] if isinstance(names, str) else names)
        if not wanted or not all(isinstance(name, str) and name in self.slots for name in wanted):
            raise TaskError(
                f"step.minimize got optimizers={names!r}. Name some of those that configure_optimizers "
                f"returned: {list(self.slots)}."
            )
        self.check_groups()
        return [self.slots[name] for name in dict.fromkeys(wanted)]

    def check_groups(self) -> None:
        for name, slot in self.slots.items():
            if _group_sizes(slot) != self._group_sizes[name]:
                raise TaskError(
                    f"The parameter groups of {type(slot.optimizer).__name__} changed during the run, as by "
                    "add_param_group. Give the optimizer all its parameters in configure_optimizers. Start "
                    "the late ones with requires_grad=False, and switch that on in run_step."
                )

    def check_parameters(self, task: nn.Module) -> None:
        current = parameters_of(task)
        if replaced := [name for name, held in self._parameters.items() if current.get(name) is not held]:
            raise TaskError(
                f"The parameter {replaced[0]} was replaced during the run, so the optimizer no longer trains it. "
                "Write the new values into it instead, with copy_ under torch.no_grad()."
            )

    def exchange(self, slots: Sequence[NamedOptimizer]) -> Exchange:
        """The exchange for what is trainable right now: a task may freeze and thaw between steps."""
        members = set().union(*(self.members[slot.name] for slot in slots))
        names = tuple(name for name, p in self._parameters.items() if p.requires_grad and name in members)
        if names not in self._exchanges:
            if len(self._exchanges) > 2 * len(self.slots):  # each holds receive buffers
                self._exchanges.clear()
            parameters = {name: self._parameters[name] for name in names}
            self._exchanges[names] = Exchange(self._group, parameters, self._shards, self._sparse)
        return self._exchanges[names]

    def learning_rates(self, slots: Sequence[NamedOptimizer]) -> dict[str, float]:
        rates = {}
        for slot in slots:
            key = "lr" if slot.name == DEFAULT_NAME else f"lr/{slot.name}"
            for index, group in enumerate(slot.optimizer.param_groups):
                if group.get("lr") is not None:
                    rates[f"{key}/group{index}" if index else key] = float(group["lr"])
        return rates

    def update(self, slots: Sequence[NamedOptimizer], gradients: Mapping[Shard, torch.Tensor]) -> None:
        for shard, gradient in gradients.items():
            target = self._refreshed(shard)
            target.grad = laid_out_like(target, gradient)
        names = {shard.name for shard in gradients}
        for slot in slots:
            if not names.isdisjoint(self.members[slot.name]):
                _step(slot)
            elif self._may_own and slot.shard_by and not slot.is_torchs:
                # It may count its calls. It may also fail without any gradient, as foreach kernels do.
                with suppress(Exception):
                    _step(slot)
        for shard in gradients:
            self.owned[shard].grad = None
        for slot in slots:
            slot.advance_to(updates=slot.updates + 1)

    def changed_attributes(self, slot: NamedOptimizer) -> dict[str, Any]:
        """What an optimizer keeps on itself, outside its `state`."""
        return {} if slot.is_torchs else self._watches[slot.name].changed()

    def warnings(self) -> list[str]:
        return [
            f"{type(slot.optimizer).__name__} changes its attribute {name}, which is not saved, and starts over "
            "when the workers change. If the result depends on it, keep it in the optimizer's `state`."
            for slot in self.slots.values()
            for name, value in self.changed_attributes(slot).items()
            if not is_scalar(value) and type(slot.optimizer).state_dict is torch.optim.Optimizer.state_dict
        ]

    def start_training(
        self, slots: Iterable[NamedOptimizer], weights: Mapping[Shard, torch.Tensor] | None = None
    ) -> None:
        """Call `train()` on those that have one. With `weights`, all workers call this together."""
        modal = [slot for slot in slots if slot.has_modes]
        self._switch(modal, "train")
        if weights is not None:  # `train()` computes them too, but with rounding
            for shard, weight in weights.items():
                self._refreshed(shard).detach().copy_(weight)
            self._publish(modal)

    @contextmanager
    def evaluating(self) -> Iterator[dict[Shard, torch.Tensor]]:
        """Inside, all workers hold the weights that `eval()` gives. Yields the owned weights that it replaced."""
        modal = [slot for slot in self.slots.values() if slot.has_modes and slot.updates]
        training = {shard: self._refreshed(shard).detach().clone() for shard in self.owned_of(modal)}
        self._switch(modal, "eval")
        self._publish(modal)
        yield training
        self.start_training(modal, training)

    def owned_of(self, slots: Iterable[NamedOptimizer]) -> list[Shard]:
        return [shard for shard in self._shards_of(slots) if shard in self.owned]

    def observe(self, monitored: float) -> None:
        for slot in self.slots.values():
            if slot.follows_validation:
                slot.scheduler.step(monitored)

    def _shards_of(self, slots: Iterable[NamedOptimizer]) -> list[Shard]:
        members = set[str]().union(*(self.members[slot.name] for slot in slots))
        return [shard for shard in self._shards if shard.name in members]

    def _refreshed(self, shard: Shard) -> nn.Parameter:
        """The task may have assigned new data to the whole parameter."""
        target = self.owned[shard]
        if shard.rows is not None:
            target.data = shard.of(self._parameters[shard.name].detach())
        return target

    @torch.no_grad()
    def _switch(self, slots: Iterable[NamedOptimizer], mode: str) -> None:
        for slot in slots if self._may_own else ():
            getattr(slot.optimizer, mode)()

    def _publish(self, slots: Iterable[NamedOptimizer]) -> None:
        if self._group.size > 1 and (shards := self._shards_of(slots)):
            weights = [shard.of(self._parameters[shard.name].detach()) for shard in shards]
            publish(self._group, make_buckets(weights, [shard.owner for shard in shards]), weights)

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

    def _restrict(self, slot: NamedOptimizer, names: Mapping[int, str]) -> None:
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


def _step(slot: NamedOptimizer) -> None:
    groups = slot.optimizer.param_groups
    before = [] if slot.is_torchs else list(map(dict, groups))
    slot.optimizer.step()
    for old, new in zip(before, groups, strict=False):
        slot.counters.update(key for key, value in new.items() if key not in old or old[key] is not value)


def _group_sizes(slot: NamedOptimizer) -> list[int]:
    return [len(group["params"]) for group in slot.optimizer.param_groups]


def _sparse_weights(task: nn.Module, slots: Iterable[NamedOptimizer]) -> set[int]:
    """The ids of the parameters whose gradients are sparse. SparseAdam also tells of a functional embedding's."""
    embeddings = [each for each in task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    declared = [
        p for slot in slots if isinstance(slot.optimizer, torch.optim.SparseAdam) for p in slot.parameters
    ]
    return set(map(id, [*(each.weight for each in embeddings if each.sparse), *declared]))


def _cut(value: Any, shard: Shard, parameter: torch.Tensor) -> Any:
    if shard.rows is None or not isinstance(value, torch.Tensor):
        return value
    return (shard.of(value) if value.shape == parameter.shape else value).clone()


def _members(slot: NamedOptimizer, names: Mapping[int, str]) -> set[str]:
    for parameter in slot.parameters:
        if id(parameter) not in names:
            raise TaskError(
                f"{type(slot.optimizer).__name__} holds a tensor of shape {tuple(parameter.shape)} that is "
                "not one of the task's parameters, so its updates would be lost. It may date from before "
                "the move to the device. Build the optimizer in configure_optimizers, from modules that "
                "are attributes of the task."
            )
    return {names[id(parameter)] for parameter in slot.parameters}
