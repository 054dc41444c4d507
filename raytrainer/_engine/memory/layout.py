"""Which share of each tensor each worker owns and stores, by the strategies' own rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.fully_sharded.model import sole_owners, unsliced_ids
from raytrainer._engine.strategies.fully_sharded.units import (
    find_units,
    large_parameters,
    reasons_to_stay_whole,
)
from raytrainer._engine.strategies.owners import assign_stripes
from raytrainer._engine.strategies.replicated.owned_optimizers import ownables_of, sparse_weights
from raytrainer._engine.task import Task


@dataclass(frozen=True)
class Shares:
    """Fractions of a tensor. Each array has a row for each tensor and a column for each rank."""

    owned: np.ndarray
    """What the rank sums the gradient of, keeps optimizer state for, and updates."""
    stored: np.ndarray
    """What it holds of the weight between steps."""
    gathered: np.ndarray
    """What it holds in addition while the tensor's unit is in use."""


class Layout:
    """It keeps shapes only, so it holds on to no memory of the task's."""

    def __init__(
        self, task: Task, optimizers: Mapping[str, NamedOptimizer], optimize: str, *, bitwise: bool
    ) -> None:
        self._is_on_rank_0 = optimize == "main"
        sharded = _sharded_parameters(task, optimizers) if optimize == "fully_sharded" else {}
        units = find_units(task, sharded, divide_compiled=not bitwise) if sharded else []
        self.units = [unit.names for unit in units]
        """The names of the sharded weights, by unit. The root unit comes first."""
        self._whole = ownables_of(task, optimizers, may_slice=not bitwise, apart=sharded)
        self._sharded = {
            name: nn.Parameter(torch.empty_like(each.detach(), device="meta"), each.requires_grad)
            for name, each in sharded.items()
        }
        unsliced = unsliced_ids(optimizers.values(), bitwise=bitwise)
        self._unsliced = {id(self._sharded[name]) for name, each in sharded.items() if id(each) in unsliced}

    def shares(self, names: Sequence[str], workers: int) -> Shares:
        shape, row_of = (len(names), workers), {name: row for row, name in enumerate(names)}
        owned, stored, gathered = np.zeros(shape), np.ones(shape), np.zeros(shape)
        shapes = {each.name: each.shape for each in self._whole}
        for shard in assign_stripes(self._whole, 1 if self._is_on_rank_0 else workers):
            share = 1 if shard.rows is None else len(shard.rows) / shapes[shard.name][0]
            owned[row_of[shard.name], shard.owner] += share
        owners = sole_owners(self.units, self._sharded, self._unsliced, workers)
        for name, parameter in self._sharded.items():
            at, rows = row_of[name], len(parameter)
            if name in owners:
                owned[at, owners[name]] = 1
                stored[at], gathered[at] = owned[at], 1 - owned[at]
            else:
                each = math.ceil(rows / workers)  # The last ranks own fewer rows, and store padding.
                owned[at] = np.clip(rows - each * np.arange(workers), 0, each) / rows
                stored[at], gathered[at] = each / rows, 1
        return Shares(owned, stored, gathered)


def _sharded_parameters(task: Task, optimizers: Mapping[str, NamedOptimizer]) -> dict[str, nn.Parameter]:
    whole, sparse = reasons_to_stay_whole(task), sparse_weights(task, optimizers.values())
    return {
        name: each
        for name, each in large_parameters(task).items()
        # A task on the meta device stands for a real one.
        if (name not in whole or each.is_meta) and id(each) not in sparse
    }
