"""Decides whether a group's workers can hold the training state, before any of it is allocated.

It compares lower bounds with whole capacities, not with what is free, so it refuses no group that could train.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from raytrainer._comm.group import Group
from raytrainer._core.device import gpu_capacity, is_gpu
from raytrainer._core.memory_advice import MemorySettings, in_units
from raytrainer._engine.memory.estimate import MemoryEstimate
from raytrainer._engine.memory.tensor_sizes import Place
from raytrainer._worker import host_memory
from raytrainer._worker.messages import Shortage

_SWITCH = "RAYTRAINER_MEMORY_CHECK"


class Limit(NamedTuple):
    key: str
    """The same for all workers that share this memory."""
    kind: str
    place: Place
    size: int


class _Excess(NamedTuple):
    limit: Limit
    ranks: list[int]
    needed: int


def limits_of(device: torch.device, node: str, rank: int) -> list[Limit]:
    if os.environ.get(_SWITCH) == "0":
        return []
    limits = [
        Limit(f"{node} {each.key}" if each.key else f"{rank} {each.kind}", each.kind, "host", each.size)
        for each in host_memory.capacities()
    ]
    size = gpu_capacity(device) if is_gpu(device) else None
    return [Limit(f"{rank} GPU", "GPU", "device", size), *limits] if size else limits


class MemoryCheck:
    """All workers of a group call `shortage` together."""

    def __init__(self, settings: MemorySettings, device: torch.device, node: str) -> None:
        self._settings, self._device, self._node = settings, device, node
        self.updated: set[str] = set()
        """The parameters that earlier groups are known to have updated."""

    def shortage(
        self, estimate: MemoryEstimate, group: Group, most: int, find_used: Callable[[], Collection[str]]
    ) -> Shortage | None:
        """`most` is the largest count allowed. `find_used` is slow, so it runs only before a first refusal."""
        own, updated = limits_of(self._device, self._node, group.rank), estimate.trainable

        def excess_in_group() -> tuple[list[list[Limit]], _Excess | None]:
            shares = group.share([own, estimate.lower_bounds(group.size, updated)[group.rank]])
            limits = [[Limit(*each) for each in share] for share, _ in shares]
            return limits, _find_excess(limits, [bounds for _, bounds in shares])

        if not excess_in_group()[1]:
            return None
        # A parameter that never gets a gradient has no state either, so count only those that do.
        updated = _union(group, self.updated) or _union(group, find_used())
        limits, excess = excess_in_group()
        if not excess:
            return None
        # New workers may come on any machine, so only the limits of the present ones are known.
        counts = range(group.size + 1, most + 1) if group.rank == 0 else ()
        needed = next(
            (n for n in counts if not _find_excess(limits, estimate.lower_bounds(n, updated))), None
        )
        return Shortage(needed, _describe(excess, group.size), self._advice(excess, most))

    def _advice(self, excess: _Excess, most: int) -> str:
        if len(excess.ranks) > 1:
            return self._settings.advice_for_a_full_node()
        advice = self._settings.advice("state", most, on_host=excess.limit.place == "host")
        more_would_help = self._settings.optimize != "main" and most > 1
        return f"Cluster.workers allows {most}, which is too few. " * more_would_help + advice


def _union(group: Group, names: Collection[str]) -> set[str]:
    return {name for share in group.share(list(names)) for name in share}


def _find_excess(limits: Sequence[Sequence[Limit]], bounds: Sequence[dict[Place, int]]) -> _Excess | None:
    needed: Counter[str] = Counter()
    for own, bound in zip(limits, bounds, strict=False):
        needed.update({limit.key: bound[limit.place] for limit in own})
    limit = next((each for own in limits for each in own if needed[each.key] > each.size), None)
    if limit is None:
        return None
    ranks = [rank for rank, own in enumerate(limits) if any(each.key == limit.key for each in own)]
    return _Excess(limit, ranks, needed[limit.key])


def _describe(excess: _Excess, workers: int) -> str:
    first, *others = excess.ranks
    who = f"the {len(excess.ranks)} that share rank {first}'s {excess.limit.kind} need" if others else ""
    return (
        f"With {workers} worker{'s' * (workers > 1)}, {who or f'rank {first} needs'} at least "
        f"{in_units(excess.needed)} for weights, gradients and optimizer state, and "
        f"{'that' if others else 'its'} {excess.limit.kind} has {in_units(excess.limit.size)}."
    )
