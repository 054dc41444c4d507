"""Brings tensors from their owners to all other workers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raytrainer._comm.buckets import Bucket, Message, Stripe, goes_direct, make_buckets
from raytrainer._comm.group import Group, Work
from raytrainer._comm.rounds import Round
from raytrainer._comm.shared_memory import SharedMemoryBuffer
from raytrainer._core.device import is_gpu
from raytrainer._core.foreach import copy_pairs


class Delivery:
    """One message under way. Until `wait` has returned, its tensors may be neither read nor written."""

    def __init__(
        self,
        group: Group,
        message: Message,
        tensors: Sequence[torch.Tensor],
        works: list[Work],
        inboxes: Mapping[Bucket, torch.Tensor],
    ) -> None:
        self.message = message
        self._group, self._tensors, self._works, self._inboxes = group, tensors, works, inboxes
        self._unpacked: Any = None

    def wait(self) -> None:
        """On a GPU, it is the caller's stream that waits. Each stream that uses the tensors must call this."""
        device = self.message.device
        if self._works:
            self._group.wait(self._works)
            _unpack(self._inboxes, self._tensors)
            self._works, self._inboxes, self._tensors = [], {}, ()
            if is_gpu(device):
                self._unpacked = torch.accelerator.current_stream(device).record_event()
        elif self._unpacked:
            torch.accelerator.current_stream(device).wait_event(self._unpacked)


def start_publishing(
    group: Group, messages: Sequence[Message], tensors: Sequence[torch.Tensor]
) -> list[Delivery]:
    """Begin to overwrite everyone's `tensors` with their owners'. The messages arrive in their order."""
    is_direct, deliveries = goes_direct(group, messages, shared=None), []
    for tag, message in enumerate(messages, start=1):
        if isinstance(message, Stripe):
            works, inboxes = _all_gather(group, message, tensors)
        else:
            works, inboxes = _send_to_all(group, message, tensors, tag if is_direct else None)
        deliveries.append(Delivery(group, message, tensors, works, inboxes))
    return deliveries


def publish_through_memory(
    group: Group, buckets: Sequence[Bucket], tensors: Sequence[torch.Tensor], shared: SharedMemoryBuffer
) -> None:
    messages = Round(group, shared)
    for tag, bucket in enumerate(buckets):
        if bucket.owner == group.rank:
            messages.send(bucket.pack([tensors[at] for at in bucket.members]), group.peers, tag)
        else:
            messages.expect(bucket, bucket.owner, tag, bucket.empty)
    awaited = [bucket for bucket in buckets if bucket.owner != group.rank]
    _unpack(dict(zip(awaited, messages.finish(), strict=True)), tensors)


def publish(group: Group, tensors: Sequence[torch.Tensor], owners: Sequence[int]) -> None:
    """Overwrite everyone's `tensors` with their owners'."""
    if group.size > 1:
        for delivery in start_publishing(group, make_buckets(tensors, owners), tensors):
            delivery.wait()


def broadcast(group: Group, tensors: Sequence[torch.Tensor], source: int) -> None:
    publish(group, [tensor.detach() for tensor in tensors], [source] * len(tensors))


def _send_to_all(
    group: Group, bucket: Bucket, tensors: Sequence[torch.Tensor], tag: int | None
) -> tuple[list[Work], dict[Bucket, torch.Tensor]]:
    """With a `tag`, the owner sends to each peer itself."""
    members, is_owner = [tensors[at] for at in bucket.members], bucket.owner == group.rank
    flat = bucket.pack(members) if is_owner else bucket.inbox(members)
    if tag is None:
        works = [group.broadcast(flat, bucket.owner)]
    elif is_owner:
        works = [group.send(flat, peer, tag) for peer in group.peers]
    else:
        works = [group.receive(flat, bucket.owner, tag)]
    return works, {} if is_owner else {bucket: flat}


def _all_gather(
    group: Group, stripe: Stripe, tensors: Sequence[torch.Tensor]
) -> tuple[list[Work], dict[Bucket, torch.Tensor]]:
    owned = [tensors[at] for bucket in stripe.owned_by[group.rank] for at in bucket.members]
    whole = stripe.empty(parts=group.size)
    parts, inboxes = whole.chunk(group.size), dict[Bucket, torch.Tensor]()
    for peer in group.peers:
        inboxes |= stripe.split(parts[peer], peer)
    return [group.all_gather(whole, stripe.pack(owned, [group.rank]))], inboxes


def _unpack(inboxes: Mapping[Bucket, torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    copy_pairs(
        (tensors[at], value)
        for bucket, flat in inboxes.items()
        if flat.data_ptr() != tensors[bucket.members[0]].data_ptr()
        for at, value in zip(bucket.members, bucket.unpack(flat), strict=True)
    )
