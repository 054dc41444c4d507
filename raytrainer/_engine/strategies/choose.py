"""Picks the strategy for `Cluster.optimize`."""

from collections.abc import Mapping

from torch import nn

from raytrainer._comm.group import Group
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.base import Strategy
from raytrainer._engine.strategies.replicated.strategy import ReplicatedStrategy


def choose_strategy(
    optimize: str, task: nn.Module, optimizers: Mapping[str, NamedOptimizer], group: Group, *, bitwise: bool
) -> Strategy:
    return ReplicatedStrategy(task, optimizers, group, sharded=optimize == "sharded", bitwise=bitwise)
