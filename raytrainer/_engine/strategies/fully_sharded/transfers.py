"""The messages that gather one weight, or take its gradient to the owners.

Between CPUs they go only between the workers concerned. On GPUs they are NCCL's collectives, so all take part.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from raytrainer._comm.group import Group, Work
from raytrainer._core.device import is_gpu
from raytrainer._engine.strategies.fully_sharded.weight import ShardedWeight

# Messages with the same tag pair up in their order. These are beyond the tags that buckets use.
_WEIGHTS_TAG, _GRADIENTS_TAG = 1 << 24, (1 << 24) + 1


@dataclass
class GradientTransfer:
    weight: ShardedWeight
    nbytes: int = 0
    """The memory that it holds on this worker until it has ended."""
    works: list[Work] = field(default_factory=list)
    arrivals: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    """Flat gradients of this worker's shard, each with its micro-batch."""


def start_gather(
    group: Group, weight: ShardedWeight, wanted_by: Sequence[int]
) -> tuple[torch.Tensor | None, list[Work]]:
    """Returns the flat tensor that will hold the whole weight, if this worker wants it, and the messages."""
    whole = weight.room_for_whole() if group.rank in wanted_by else None
    if group.size == 1:
        return whole, []
    if is_gpu(weight.device):
        if weight.owner == group.rank:
            return whole, [group.broadcast(weight.own_flat, group.rank)]
        target = weight.new_flat(weight.padded_numel) if whole is None else whole
        if weight.owner is None:
            return whole, [group.all_gather(target, weight.own_flat)]
        return whole, [group.broadcast(target, weight.owner)]
    others = [shard for shard in weight.shards if shard.owner != group.rank]
    works = []
    if whole is not None:
        works += [group.receive(weight.part(whole, shard), shard.owner, _WEIGHTS_TAG) for shard in others]
    if shard := weight.own_shard:
        own = weight.own_flat[: weight.own.numel()]
        works += [group.send(own, peer, _WEIGHTS_TAG) for peer in wanted_by if peer != group.rank]
        if whole is not None and weight.owner is None:
            weight.part(whole, shard).copy_(own)
    return whole, works


def start_reduce(
    group: Group,
    weight: ShardedWeight,
    gradient: torch.Tensor | None,
    senders: Mapping[int, int],
    bitwise: bool,
) -> Iterator[GradientTransfer]:
    """`senders` has the micro-batch of each rank that brings a gradient. Each transfer starts when it is yielded."""
    flat = None if gradient is None else gradient.reshape(-1).contiguous()
    if is_gpu(weight.device) and group.size > 1 and not bitwise:
        yield _sum_on_the_way(group, weight, flat, min(senders.values()))
    elif weight.owner is None:
        yield _send_directly(group, weight, flat, senders)
    else:  # A sole owner takes one sender's at a time, since it may have no room for all.
        send = _send_to_owners_gpu if is_gpu(weight.device) and group.size > 1 else _send_directly
        for rank, micro_batch in senders.items():
            yield send(group, weight, flat if rank == group.rank else None, {rank: micro_batch})


def _sum_on_the_way(
    group: Group, weight: ShardedWeight, flat: torch.Tensor | None, micro_batch: int
) -> GradientTransfer:
    if flat is None:
        flat = weight.new_flat(weight.padded_numel).zero_()
    elif len(flat) < weight.padded_numel:
        flat = F.pad(flat, (0, weight.padded_numel - len(flat)))
    if weight.owner is None:
        total = weight.new_flat(len(weight.own_flat))
        work = group.reduce_scatter(total, flat)
    else:
        total, work = flat, group.reduce(flat, weight.owner)
    return GradientTransfer(weight, flat.nbytes, [work], [(micro_batch, total)] if weight.own_shard else [])


def _send_directly(
    group: Group, weight: ShardedWeight, flat: torch.Tensor | None, senders: Mapping[int, int]
) -> GradientTransfer:
    transfer = GradientTransfer(weight)
    for rank, micro_batch in senders.items() if weight.own_shard else ():
        if rank != group.rank:
            transfer.arrivals.append((micro_batch, inbox := weight.new_flat(weight.own.numel())))
            transfer.works.append(group.receive(inbox, rank, _GRADIENTS_TAG))
            transfer.nbytes += inbox.nbytes
    if flat is not None:
        transfer.nbytes += flat.nbytes
        for shard in weight.shards:
            # Its own part comes last, so that a sum goes into an inbox and not into `flat`.
            if shard.owner == group.rank:
                transfer.arrivals.append((senders[group.rank], weight.part(flat, shard)))
            else:
                transfer.works.append(group.send(weight.part(flat, shard), shard.owner, _GRADIENTS_TAG))
    return transfer


def _send_to_owners_gpu(
    group: Group, weight: ShardedWeight, flat: torch.Tensor | None, senders: Mapping[int, int]
) -> GradientTransfer:
    ((sender, micro_batch),), ranks = senders.items(), range(group.size)
    outgoing = [[flat] if flat is not None and rank == weight.owner else [] for rank in ranks]
    incoming = [[weight.padded_numel] if weight.own_shard and rank == sender else [] for rank in ranks]
    arrivals = group.all_to_all(outgoing, incoming, weight.layout.dtype, weight.device)
    return GradientTransfer(
        weight, sum(each.nbytes for each in arrivals), arrivals=[(micro_batch, each) for each in arrivals]
    )
