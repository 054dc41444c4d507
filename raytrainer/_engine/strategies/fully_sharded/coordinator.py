"""Lets each worker ask for weights and hand in gradients in an order of its own.

NCCL pairs collectives by their order alone, and workers differ in their micro-batches and in the routes that rows
take. So they go in rounds. Each worker announces what it wants and what it brings, and then all start the union
of those transfers in one fixed order. A worker that has finished keeps answering until all have.

No wait can deadlock: a worker waits only for transfers that it has started, and all start them in the same order.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from raytrainer._comm.group import Group, Work
from raytrainer._core.device import is_gpu
from raytrainer._engine.strategies.base import Gradients
from raytrainer._engine.strategies.fully_sharded.gradient_sums import GradientSum, RunningSum, TreeSum
from raytrainer._engine.strategies.fully_sharded.transfers import GradientTransfer, start_gather, start_reduce
from raytrainer._engine.strategies.fully_sharded.weight import ShardedWeight

_FINISHED = sys.maxsize


class _Announcement(NamedTuple):
    units: list[int]
    """The units that the worker wants."""
    gradients: list[str]
    micro_batch: int
    """Where those gradients come from. The worker has handed in all of its earlier micro-batches."""


class Gather(NamedTuple):
    """A unit's weights, while they are under way."""

    wholes: list[torch.Tensor]
    works: list[Work]


class Coordinator:
    """Serves one series of passes: a call of `step.minimize`, or a validation."""

    def __init__(self, group: Group, units: Sequence[Sequence[ShardedWeight]], *, bitwise: bool) -> None:
        self.micro_batch = 0
        """The micro-batch whose backward pass runs here, or ran last."""
        self._group, self._units, self._bitwise = group, units, bitwise
        self._weights = {weight.name: weight for unit in units for weight in unit}
        self._ready: dict[str, torch.Tensor] = {}
        self._in_flight = deque[tuple[GradientTransfer, int]]()
        self._sums = dict[ShardedWeight, GradientSum]()
        # Gradients are handed in, and awaited, once they exceed this. On a GPU they queue behind the gather of a
        # whole block, so with less the next kernels would wait.
        block = max(sum(weight.layout.nbytes for weight in unit) for unit in units[1:] or units)
        self._budget = block if any(is_gpu(each.device) for each in self._weights.values()) else block // 4

    def request(self, units: Collection[int]) -> dict[int, Gather]:
        """Start to gather these units, and to send the gradients that are ready."""
        return self._round(units)[0] if units or self._ready else {}

    def hand_in(self, weight: ShardedWeight, gradient: torch.Tensor) -> None:
        earlier = self._ready.get(weight.name)
        self._ready[weight.name] = gradient if earlier is None else earlier + gradient
        if sum(each.nbytes for each in self._ready.values()) > self._budget:
            self._round(())

    def finish(self) -> Gradients:
        """Answer the other workers until all have finished. Returns the summed gradients of this worker's shards."""
        self.micro_batch = _FINISHED
        while not self._round(())[1]:
            pass
        self._complete_down_to(None)
        sums, self._sums = self._sums, {}
        return {w.own_shard: w.shaped(each.total()) for w, each in sums.items() if w.own_shard}

    def _round(self, units: Collection[int]) -> tuple[dict[int, Gather], bool]:
        """Returns this worker's gathers, and whether all workers have finished."""
        group, gradients, self._ready = self._group, self._ready, {}
        mine = _Announcement(list(units), list(gradients), self.micro_batch)
        announcements = [_Announcement(*each) for each in group.share(mine)]

        gathers = {}
        for unit in dict.fromkeys(unit for each in announcements for unit in each.units):
            wanted_by = [rank for rank, each in enumerate(announcements) if unit in each.units]
            started = [start_gather(group, weight, wanted_by) for weight in self._units[unit]]
            works = [work for _, each in started for work in each]
            if unit in units:
                gathers[unit] = Gather([whole for whole, _ in started if whole is not None], works)
            else:  # On a GPU this frees the memory that it had to receive them in.
                group.wait(works)

        complete = min(each.micro_batch for each in announcements)
        senders = defaultdict[str, dict[int, int]](dict)
        for rank, each in enumerate(announcements):
            for name in each.gradients:
                senders[name][rank] = each.micro_batch
        for name, ranks in senders.items():
            weight = self._weights[name]
            for transfer in start_reduce(group, weight, gradients.pop(name, None), ranks, self._bitwise):
                self._in_flight.append((transfer, complete))
                self._complete_down_to(self._budget)
        return gathers, complete == _FINISHED

    def _complete_down_to(self, budget: int | None) -> None:
        """Wait for the oldest gradient transfers, until the rest fit in `budget` bytes or none is left."""
        in_flight = self._in_flight
        while in_flight and (budget is None or sum(each.nbytes for each, _ in in_flight) > budget):
            transfer, complete = in_flight.popleft()
            self._group.wait(transfer.works)
            for micro_batch, gradient in transfer.arrivals:
                self._sum_for(transfer.weight).add(micro_batch, gradient, complete)

    def _sum_for(self, weight: ShardedWeight) -> GradientSum:
        if weight not in self._sums:
            dtype = torch.float32 if weight.has_master else weight.layout.dtype
            self._sums[weight] = TreeSum() if self._bitwise else RunningSum(dtype)
        return self._sums[weight]
