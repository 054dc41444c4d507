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

_Started = tuple[list[Work], dict[Bucket, torch.Tensor]]
"""What to wait for, and the tensor in which each bucket from another worker arrives."""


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
    if not goes_direct(group, messages, shared=None):
        started = {each: _start_collective(group, each, tensors) for each in messages}
    else:
        tags = {bucket: tag for tag, each in enumerate(messages, start=1) for bucket in each.buckets}
        # gloo holds a message back until its receiver asks, and a request must not queue behind what is sent here.
        receives_first = sorted(tags, key=lambda bucket: bucket.owner == group.rank)
        started = {each: _start_direct(group, each, tensors, tags[each]) for each in receives_first}
    return [Delivery(group, message, tensors, *started[message]) for message in messages]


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


def _start_direct(group: Group, bucket: Bucket, tensors: Sequence[torch.Tensor], tag: int) -> _Started:
    members = [tensors[at] for at in bucket.members]
    if bucket.owner == group.rank:
        flat = bucket.pack(members)
        return [group.send(flat, peer, tag) for peer in group.peers], {}
    inbox = bucket.inbox(members)
    return [group.receive(inbox, bucket.owner, tag)], {bucket: inbox}


def _start_collective(group: Group, message: Message, tensors: Sequence[torch.Tensor]) -> _Started:
    if isinstance(message, Stripe):
        return _start_all_gather(group, message, tensors)
    members = [tensors[at] for at in message.members]
    if message.owner == group.rank:
        return [group.broadcast(message.pack(members), message.owner)], {}
    inbox = message.inbox(members)
    return [group.broadcast(inbox, message.owner)], {message: inbox}


def _start_all_gather(group: Group, stripe: Stripe, tensors: Sequence[torch.Tensor]) -> _Started:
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
