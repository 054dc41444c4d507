"""The task's optimizers on one worker, holding state only for the shards that it owns."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._comm.publishing import publish
from raytrainer._core.errors import TaskError
from raytrainer._engine.introspection import AttributeWatch, is_dense, is_scalar
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optim.named import NamedOptimizer, prefer_fused
from raytrainer._engine.optim.offload.placement import StatePlacement, copy_for, place_state
from raytrainer._engine.strategies.master_weights import MasterWeights
from raytrainer._engine.strategies.owners import Ownable, Shard, assign_stripes

# Workers that own nothing advance their schedules without ever stepping.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before", module="raytrainer")
_SAVED_ANYWAY = frozenset({"state", "param_groups", "defaults"})


class OwnedOptimizers:
    """A parameter that another worker owns gets no `.grad` here, so the optimizer builds no state for it."""

    def __init__(
        self,
        task: nn.Module,
        optimizers: Mapping[str, NamedOptimizer],
        group: Group,
        *,
        sharded: bool,
        may_slice: bool,
        apart: Mapping[Shard, torch.Tensor | None] = {},
        offload: bool = False,
        rounded: Collection[str] = (),
    ) -> None:
        self._optimizers = optimizers
        self._group, self._may_own = group, sharded or group.rank == 0
        parameters = parameters_of(task)
        names = {id(parameter): name for name, parameter in parameters.items()}
        self._members = {name: _members(named, names) for name, named in optimizers.items()}
        held = set().union(*self._members.values())
        self._parameters = {name: parameter for name, parameter in parameters.items() if name in held}
        sparse = sparse_weights(task, optimizers.values())
        self.sparse = {names[key] for key in sparse if key in names}
        self.apart = {shard.name for shard in apart}
        """The parameters whose shards have memory of their own, since no worker keeps them whole."""
        ownables = ownables_of(task, optimizers, may_slice=may_slice, apart=self.apart)
        self.shards = assign_stripes(ownables, group.size if sharded else 1)
        self.shards += [shard for shard in apart if shard.name in held]
        self.masters = MasterWeights(task, group, [s for s in self.shards if s.name in rounded], apart)
        self.tensors = {s: self._tensor_for(s, apart.get(s)) for s in self.shards if s.owner == group.rank}
        """The tensor that the optimizers update for each shard owned here."""
        for named in optimizers.values():
            prefer_fused(named.optimizer, sparse)
            self._keep_owned(named, names, offload)
        self.placement = place_state(optimizers.values(), self.tensors.values(), offload=offload)
        self._group_sizes = {name: _group_sizes(named) for name, named in optimizers.items()}
        self._watches = {
            name: AttributeWatch(named.optimizer, _SAVED_ANYWAY, saved=names.keys())
            for name, named in optimizers.items()
        }

    def parameter(self, name: str) -> nn.Parameter:
        return self._parameters[name]

    def slices(self) -> list[torch.Tensor]:
        """The tensors that the optimizers update in place of a parameter."""
        return [each for shard, each in self.tensors.items() if each is not self._parameters[shard.name]]

    def check_groups(self) -> None:
        for name, named in self._optimizers.items():
            if _group_sizes(named) != self._group_sizes[name]:
                raise TaskError(
                    f"The parameter groups of {type(named.optimizer).__name__} changed during the run, as by "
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

    def trainable(self, optimizers: Sequence[NamedOptimizer]) -> dict[str, nn.Parameter]:
        """These optimizers' parameters that now require a gradient."""
        members = set().union(*(self._members[named.name] for named in optimizers))
        return {name: p for name, p in self._parameters.items() if p.requires_grad and name in members}

    def update(self, optimizers: Sequence[NamedOptimizer], gradients: Mapping[Shard, torch.Tensor]) -> None:
        with self.masters_in_place(optimizers):
            self._update(optimizers, gradients)
        for named in optimizers:
            named.advance_to(updates=named.updates + 1)

    def masters_in_place(self, optimizers: Iterable[NamedOptimizer]) -> AbstractContextManager[None]:
        """Inside, these optimizers see the float32 masters of the weights that have any."""
        shards = self.owned_of(optimizers) if self.masters.values else []
        return self.masters.in_place_of({shard: self.tensors[shard] for shard in shards})

    def _update(self, optimizers: Sequence[NamedOptimizer], gradients: Mapping[Shard, torch.Tensor]) -> None:
        slices = {}
        for shard, gradient in gradients.items():
            target = self.current_tensor(shard)
            target.grad = laid_out_like(target, gradient.to(target.dtype))
            if shard.rows is not None:
                slices[target] = target.detach()
        names = {shard.name for shard in gradients}
        for named in optimizers:
            if not names.isdisjoint(self._members[named.name]):
                _step(named, self.placement)
            elif self._may_own and named.shard_by and not named.is_builtin:
                # A custom optimizer may count its calls, so it steps even with no gradient. Some then raise.
                with suppress(Exception):
                    _step(named, self.placement)
        for shard in gradients:
            self.tensors[shard].grad = None
        for target, values in slices.items():
            if target.data_ptr() != values.data_ptr():  # The optimizer has assigned to the slice's `.data`.
                target.data = values.copy_(target.detach())

    def changed_attributes(self, named: NamedOptimizer) -> dict[str, Any]:
        """What an optimizer keeps on itself, outside its `state`."""
        return {} if named.is_builtin else self._watches[named.name].changed()

    def warnings(self) -> list[str]:
        return self.placement.warnings() + [
            f"{type(named.optimizer).__name__} changes its attribute {name}, which is not saved, and starts over "
            "when the workers change. If the result depends on it, keep it in the optimizer's `state`."
            for named in self._optimizers.values()
            for name, value in self.changed_attributes(named).items()
            if not is_scalar(value) and type(named.optimizer).state_dict is torch.optim.Optimizer.state_dict
        ]

    def start_training(
        self, optimizers: Iterable[NamedOptimizer], weights: Mapping[Shard, torch.Tensor] | None = None
    ) -> None:
        """Call `train()` on the optimizers that have it. With `weights`, all workers must call this together."""
        switching = [named for named in optimizers if named.has_modes]
        with self.masters_in_place(switching):
            self._switch(switching, "train")
            for shard, weight in (weights or {}).items():  # `train()` computes them too, but it rounds.
                self.current_tensor(shard).detach().copy_(weight)
        if weights is not None:
            self._publish(switching)

    @contextmanager
    def evaluating(self) -> Iterator[dict[Shard, torch.Tensor]]:
        """Inside, all workers hold the weights that `eval()` gives. Yields the owned weights that it replaced."""
        switching = [named for named in self._optimizers.values() if named.has_modes and named.updates]
        with self.masters_in_place(switching):
            training = {s: self.placement.copy_of(self.current_tensor(s)) for s in self.owned_of(switching)}
            self._switch(switching, "eval")
        self._publish(switching)
        yield training
        self.start_training(switching, training)

    def owned_of(self, optimizers: Iterable[NamedOptimizer]) -> list[Shard]:
        return [shard for shard in self._shards_of(optimizers) if shard in self.tensors]

    def _shards_of(self, optimizers: Iterable[NamedOptimizer]) -> list[Shard]:
        members = set[str]().union(*(self._members[named.name] for named in optimizers))
        return [shard for shard in self.shards if shard.name in members]

    def current_tensor(self, shard: Shard) -> nn.Parameter:
        """The shard's tensor. A slice is taken anew, since the task may have assigned to the parameter's `.data`."""
        target = self.tensors[shard]
        if shard.rows is not None and shard.name not in self.apart and shard not in self.masters.values:
            target.data = shard.of(self._parameters[shard.name].detach())
        return target

    @torch.no_grad()
    def _switch(self, optimizers: Iterable[NamedOptimizer], mode: str) -> None:
        for named in optimizers if self._may_own else ():
            self.placement.switch(named, mode)

    def _publish(self, optimizers: Iterable[NamedOptimizer]) -> None:
        shards = [shard for shard in self._shards_of(optimizers) if shard.name not in self.apart]
        weights = [shard.of(self._parameters[shard.name].detach()) for shard in shards]
        publish(self._group, weights, [shard.owner for shard in shards])

    def _tensor_for(self, shard: Shard, values: torch.Tensor | None) -> nn.Parameter:
        parameter = self._parameters[shard.name]
        if shard.rows is None:
            return parameter
        values = self.masters.values.get(shard, values)
        return nn.Parameter(shard.of(parameter.detach()) if values is None else values)

    def _keep_owned(self, named: NamedOptimizer, names: Mapping[int, str], offload: bool) -> None:
        """Add the owned slices to their groups, and drop state made up front (Adagrad's) for the rest."""
        owned: dict[str, list[Shard]] = {}
        for shard in self.tensors:
            owned.setdefault(shard.name, []).append(shard)
        state = named.optimizer.state
        for group in named.optimizer.param_groups:
            for parameter in list(group["params"]):
                initial = state.pop(parameter, None)
                for shard in owned.get(names[id(parameter)], []):
                    if shard.rows is not None:
                        group["params"].append(self.tensors[shard])
                        group.get("param_names", []).append(shard.name)
                    if initial is not None:
                        fields = {k: _cut(v, shard, parameter, offload) for k, v in initial.items()}
                        has_master = shard in self.masters.values
                        state[self.tensors[shard]] = _widened(fields) if has_master else fields


def ownables_of(
    task: nn.Module, optimizers: Mapping[str, NamedOptimizer], *, may_slice: bool, apart: Collection[str]
) -> list[Ownable]:
    """The optimizers' parameters that need an owner: all but those named in `apart`."""
    parameters, sparse = parameters_of(task), sparse_weights(task, optimizers.values())
    names = {id(parameter): name for name, parameter in parameters.items()}
    members = [(named, _members(named, names)) for named in optimizers.values()]
    ownables = []
    for name, parameter in parameters.items():
        holders = [(number, named) for number, (named, held) in enumerate(members) if name in held]
        if holders and name not in apart:
            sliceable = (
                may_slice
                and parameter.is_contiguous()
                and id(parameter) not in sparse
                and all(named.shard_by == "element" for _, named in holders)
            )
            pool = holders[0][0] + (0 if parameter.requires_grad else len(optimizers))
            ownables.append(Ownable(name, tuple(parameter.shape), sliceable, pool))
    return ownables


def laid_out_like(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Fused kernels walk raw memory, so a channels-last weight needs a channels-last gradient and state."""
    if value.is_sparse or value.stride() == target.stride():
        return value
    return torch.empty_like(target, dtype=value.dtype, device=value.device).copy_(value)


def _step(named: NamedOptimizer, placement: StatePlacement) -> None:
    groups = named.optimizer.param_groups
    before = [] if named.is_builtin else list(map(dict, groups))
    placement.step(named)
    for old, new in zip(before, groups, strict=False):
        named.counters.update(key for key, value in new.items() if key not in old or old[key] is not value)


def _group_sizes(named: NamedOptimizer) -> list[int]:
    return [len(group["params"]) for group in named.optimizer.param_groups]


def sparse_weights(task: nn.Module, optimizers: Iterable[NamedOptimizer]) -> set[int]:
    """The ids of the parameters whose gradients are sparse. All that SparseAdam holds are among them."""
    embeddings = [each for each in task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    declared = [
        p
        for named in optimizers
        if isinstance(named.optimizer, torch.optim.SparseAdam)
        for p in named.parameters
    ]
    return set(map(id, [*(each.weight for each in embeddings if each.sparse), *declared]))


def _cut(value: Any, shard: Shard, parameter: torch.Tensor, offload: bool) -> Any:
    """The shard's part of some state. If the parameter was built in a file, so was state of its shape."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.shape == parameter.shape and value.ndim:
        return copy_for(parameter.device, shard.of(value), offload=offload)
    return value if shard.rows is None else value.clone()


def _widened(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """State that was made up front for a bfloat16 weight must match that weight's float32 master."""
    return {k: v.float() if is_dense(v) and v.dtype == torch.bfloat16 else v for k, v in fields.items()}


def _members(named: NamedOptimizer, names: Mapping[int, str]) -> set[str]:
    for parameter in named.parameters:
        if id(parameter) not in names:
            raise TaskError(
                f"{type(named.optimizer).__name__} holds a tensor of shape {tuple(parameter.shape)} that is "
                "not one of the task's parameters, so its updates would be lost. It may date from before "
                "the move to the device. Build the optimizer in configure_optimizers, from modules that "
                "are attributes of the task."
            )
    return {names[id(parameter)] for parameter in named.parameters}
