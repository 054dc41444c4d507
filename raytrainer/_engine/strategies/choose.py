"""Picks the strategy for `Cluster.optimize`."""

from collections.abc import Mapping

from raytrainer._comm.group import Group
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.base import Strategy
from raytrainer._engine.strategies.fully_sharded.strategy import FullyShardedStrategy
from raytrainer._engine.strategies.master_choice import names_with_masters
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
    master_weights: bool,
) -> Strategy:
    rounded = names_with_masters(task, optimizers.values()) if master_weights else set()
    if optimize == "fully_sharded":
        return FullyShardedStrategy(
            task, optimizers, group, bitwise=bitwise, offload=offload, rounded=rounded
        )
    return ReplicatedStrategy(
        task,
        optimizers,
        group,
        sharded=optimize == "sharded",
        bitwise=bitwise,
        offload=offload,
        rounded=rounded,
    )
