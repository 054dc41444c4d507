"""Sums each bucket at its owner, by the quickest transport that the group has."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from raytrainer._comm.buckets import Bucket, Message, Stripe, goes_direct
from raytrainer._comm.group import Group, Work
from raytrainer._comm.rounds import Round

_MAX_BYTES_IN_FLIGHT = 64 << 20
_FIRST_TAG = 1 << 23  # Weights travel during the passes too, with lower tags.


class Reducer(Protocol):
    """All workers `add` the same messages in the same order, and then call `finish`."""

    def add(self, message: Any, flat: torch.Tensor, /) -> None:
        """Contribute this worker's values. The reducer may overwrite them."""

    def finish(self) -> dict[Bucket, torch.Tensor]:
        """Return the sums of the buckets that this worker owns."""


def start_reducer(group: Group, messages: Sequence[Message], senders: Sequence[int]) -> Reducer:
    """The ranks that are not among `senders` contribute only zeros."""
    if not goes_direct(group, messages, group.shared_gradients):
        return _CollectiveReducer(group)
    if group.shared_gradients:
        return _SharedMemoryReducer(group, senders)
    return _PointToPointReducer(group, senders, [bucket for each in messages for bucket in each.buckets])


class _CollectiveReducer:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._works: list[Work] = []
        self._sums: dict[Bucket, torch.Tensor] = {}

    def add(self, message: Message, flat: torch.Tensor) -> None:
        group = self._group
        if isinstance(message, Stripe):
            part = message.empty(parts=1)
            self._works.append(group.reduce_scatter(part, flat))
            self._sums |= message.split(part, group.rank)
        else:
            self._works.append(group.reduce(flat, message.owner))
            if message.owner == group.rank:
                self._sums[message] = flat

    def finish(self) -> dict[Bucket, torch.Tensor]:
        self._group.wait(self._works)
        self._works.clear()
        return self._sums


class _SharedMemoryReducer:
    def __init__(self, group: Group, senders: Sequence[int]) -> None:
        self._rank, self._senders = group.rank, senders
        self._round = Round(group, group.shared_gradients)
        self._added = 0
        self._sums: dict[Bucket, torch.Tensor] = {}
        self._awaited: list[Bucket] = []

    def add(self, bucket: Bucket, flat: torch.Tensor) -> None:
        self._added += 1
        if bucket.owner == self._rank:
            self._sums[bucket] = flat
            for peer in (rank for rank in self._senders if rank != self._rank):
                self._round.expect(bucket, peer, self._added, bucket.empty)
                self._awaited.append(bucket)
        elif self._rank in self._senders:
            self._round.send(flat, [bucket.owner], self._added)

    def finish(self) -> dict[Bucket, torch.Tensor]:
        for bucket, arrival in zip(self._awaited, self._round.finish(), strict=True):
            self._sums[bucket] += arrival
        return self._sums


class _Transfer(NamedTuple):
    """One bucket's messages, while they are under way."""

    bucket: Bucket
    flat: torch.Tensor
    inboxes: list[torch.Tensor]
    works: list[Work]

    @property
    def nbytes(self) -> int:
        return self.flat.nbytes * max(1, len(self.inboxes))


class _PointToPointReducer:
    """Limits the bytes in flight, so that sent gradients and receive buffers are freed during the backward pass.

    The waits can't deadlock. A worker only waits for buckets that it has added, and the worker that has added
    the fewest finds all of those added by its peers.
    """

    def __init__(self, group: Group, senders: Sequence[int], buckets: Sequence[Bucket]) -> None:
        self._group, self._senders = group, senders
        self._tags = {bucket: tag for tag, bucket in enumerate(buckets, _FIRST_TAG)}
        self._bytes_in_flight = 0
        self._in_flight: deque[_Transfer] = deque()
        self._sums: dict[Bucket, torch.Tensor] = {}
        # gloo holds a message back until its receiver asks for it. An owner with room for all asks before its
        # own passes, so that quicker peers needn't wait for those.
        own = [bucket for bucket in buckets if bucket.owner == group.rank]
        has_room = sum(bucket.nbytes for bucket in own) * len(senders) <= _MAX_BYTES_IN_FLIGHT // 2
        self._asked_for = {bucket: self._receive(bucket) for bucket in own if has_room}

    def add(self, bucket: Bucket, flat: torch.Tensor) -> None:
        group = self._group
        if bucket.owner == group.rank:
            inboxes, works = (
                self._asked_for.pop(bucket) if bucket in self._asked_for else self._receive(bucket)
            )
            transfer = _Transfer(bucket, flat, inboxes, works)
        else:
            sent = [group.send(flat, bucket.owner, self._tags[bucket])] if group.rank in self._senders else []
            transfer = _Transfer(bucket, flat, [], sent)
        self._in_flight.append(transfer)
        self._bytes_in_flight += transfer.nbytes
        while self._bytes_in_flight > _MAX_BYTES_IN_FLIGHT and len(self._in_flight) > 1:
            self._complete_oldest()

    def finish(self) -> dict[Bucket, torch.Tensor]:
        while self._in_flight:
            self._complete_oldest()
        return self._sums

    def _receive(self, bucket: Bucket) -> tuple[list[torch.Tensor], list[Work]]:
        inboxes = {peer: bucket.empty() for peer in self._senders if peer != self._group.rank}
        works = [self._group.receive(inbox, peer, self._tags[bucket]) for peer, inbox in inboxes.items()]
        return list(inboxes.values()), works

    def _complete_oldest(self) -> None:
        transfer = self._in_flight.popleft()
        self._group.wait(transfer.works)
        self._bytes_in_flight -= transfer.nbytes
        if transfer.bucket.owner == self._group.rank:
            # The sum goes into an inbox, since `flat` may be a slice that keeps a whole gradient in memory.
            total = transfer.flat
            for inbox in transfer.inboxes:
                total = inbox.add_(total)
            self._sums[transfer.bucket] = total
