"""Divides the work of saving the weights. All workers hold the same ones, so any of them can save any."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from raytrainer._core.state import MODULE_VERSIONS, Alias, Rows, State
from raytrainer._engine.introspection import is_dense
from raytrainer._engine.names import by_plain_name
from raytrainer._engine.strategies.owners import Ownable, assign_owners, owner_count


def share_of_weights(task: nn.Module, rank: int, savers: range, left_out: Collection[str]) -> State:
    """The entries of the task's state dict that `rank` saves, if the ranks in `savers` save equal shares."""
    state_dict = task.state_dict(keep_vars=True)
    kept = {name: value for name, value in by_plain_name(state_dict).items() if name not in left_out}
    values = _with_aliases(
        {name: value.detach() if isinstance(value, torch.Tensor) else value for name, value in kept.items()}
    )
    ownables = [
        Ownable(name, tuple(value.shape), sliceable=True) if is_dense(value) else Ownable(name, ())
        for name, value in values.items()
    ]
    state: State = {}
    for shard in assign_owners(ownables, min(len(savers), owner_count(ownables, len(savers)))):
        if savers[shard.owner] != rank:
            continue
        key, value = ("model", shard.name), values[shard.name]
        if shard.rows is None:
            state[key] = value
        else:
            state.setdefault(key, Rows(len(value))).parts[shard.rows.start] = shard.of(value)
    if rank == 0:
        state[MODULE_VERSIONS] = by_plain_name(getattr(state_dict, "_metadata", {}))
    return state


def _with_aliases(weights: dict[str, Any]) -> dict[str, Any]:
    """A tied weight is saved under its first name, and its other names refer to that."""
    values = dict(weights)
    first_names: dict[Any, str] = {}
    for name, value in weights.items():
        if is_dense(value) and value.numel():
            first = first_names.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), name)
            if first != name:
                values[name] = Alias(("model", first))
    return values
