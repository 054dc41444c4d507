"""Picks the strategy for `Cluster.optimize`."""

from collections.abc import Mapping

from raytrainer._comm.group import Group
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.base import Strategy
from raytrainer._engine.strategies.fully_sharded.strategy import FullyShardedStrategy
from raytrainer._engine.strategies.replicated.strategy import ReplicatedStrategy
from raytrainer._engine.task import Task


def choose_strategy(
    optimize: str,
    task: Task,
    optimizers: Mapping[str, NamedOptimizer],
    group: Group,
    *,
    bitwise: bool,
    offload: bool,
) -> Strategy:
    if optimize == "fully_sharded":
        return FullyShardedStrategy(task, optimizers, group, bitwise=bitwise, offload=offload)
    return ReplicatedStrategy(
        task, optimizers, group, sharded=optimize == "sharded", bitwise=bitwise, offload=offload
    )
