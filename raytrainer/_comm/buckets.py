"""Tensors grouped into messages: large ones travel alone and uncopied, small ones packed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from raytrainer._comm.group import Group
from raytrainer._comm.shared_memory import SharedMemoryBuffer
from raytrainer._core.foreach import flatten, unflatten

# On a CPU a copy costs more than a message, and on a GPU far less than a collective.
_ALONE_FROM_BYTES = {"cpu": 1 << 19, "gpu": 1 << 24}
_PACKED_UP_TO_BYTES = {"cpu": 1 << 22, "gpu": 1 << 26}
# gloo's send and receive beat its collectives, but a sole owner would need a buffer for every peer.
_MAX_DIRECT_PEERS_PER_OWNER, _ALWAYS_DIRECT_BELOW_BYTES = 3, 1 << 20
_MAX_PADDING = 0.5
_ALIGNMENT = 16

Tensors = Sequence[torch.Tensor | None]
"""A value for each of a message's members. None stands for zeros."""


@dataclass(eq=False)
class Bucket:
    """Tensors that have one owner."""

    owner: int
    dtype: torch.dtype
    device: torch.device
    stripe: int = 0
    members: list[int] = field(default_factory=list)
    """Positions in the list of tensors that the buckets were made for."""
    layouts: list[torch.Tensor] = field(default_factory=list)
    """The members' shapes, as tensors on the meta device."""
    numel: int = 0

    @property
    def buckets(self) -> list["Bucket"]:
        return [self]

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        return torch.empty(self.numel, dtype=self.dtype, device=self.device)

    def inbox(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A tensor in which to receive new values for `tensors`. A lone contiguous tensor takes them in place."""
        return tensors[0].view(-1) if len(tensors) == 1 and tensors[0].is_contiguous() else self.empty()

    def filled(self, tensors: Tensors) -> list[torch.Tensor]:
        return [
            torch.zeros_like(layout, device=self.device) if tensor is None else tensor
            for tensor, layout in zip(tensors, self.layouts, strict=True)
        ]

    def pack(self, tensors: Tensors) -> torch.Tensor:
        """One flat tensor. A lone contiguous tensor is not copied."""
        return flatten(self.filled(tensors))

    def unpack(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return unflatten(flat, self.layouts)


class Stripe:
    """Buckets of all owners that one collective carries. Each owner's part is padded to the same `width`."""

    def __init__(self, buckets: Sequence[Bucket], ranks: int) -> None:
        self.dtype, self.device = buckets[0].dtype, buckets[0].device
        self.owned_by: list[list[Bucket]] = [[] for _ in range(ranks)]
        for bucket in buckets:
            self.owned_by[bucket.owner].append(bucket)
        self.buckets = list(chain(*self.owned_by))
        self.members = [member for bucket in self.buckets for member in bucket.members]
        self._sizes = [sum(bucket.numel for bucket in owned) for owned in self.owned_by]
        self.width = max(self._sizes) + -max(self._sizes) % _ALIGNMENT

    @property
    def is_even(self) -> bool:
        return max(self._sizes) * len(self._sizes) <= (1 + _MAX_PADDING) * sum(self._sizes)

    def empty(self, parts: int) -> torch.Tensor:
        return torch.empty(parts * self.width, dtype=self.dtype, device=self.device)

    def pack(self, tensors: Tensors, ranks: Sequence[int] | None = None) -> torch.Tensor:
        """The parts of `ranks`, or of all. `tensors` has their members only."""
        remaining, pieces = iter(tensors), list[torch.Tensor]()
        padding = torch.zeros(self.width - min(self._sizes), dtype=self.dtype, device=self.device)
        for rank in range(len(self._sizes)) if ranks is None else ranks:
            for bucket in self.owned_by[rank]:
                pieces += bucket.filled([next(remaining) for _ in bucket.members])
            pieces.append(padding[: self.width - self._sizes[rank]])
        return flatten(pieces)

    def split(self, part: torch.Tensor, rank: int) -> dict[Bucket, torch.Tensor]:
        """The flat tensor of each bucket in one rank's part."""
        owned = self.owned_by[rank]
        return dict(
            zip(owned, part[: self._sizes[rank]].split([bucket.numel for bucket in owned]), strict=True)
        )


Message = Bucket | Stripe


def make_buckets(
    tensors: Sequence[torch.Tensor], owners: Sequence[int], stripes: Sequence[int] | None = None
) -> list[Bucket]:
    """Group tensors by owner, type, device and stripe. The buckets are ordered by their last members."""
    buckets: list[Bucket] = []
    filling: dict[tuple[int, torch.dtype, torch.device, int], Bucket] = {}
    for position, (tensor, owner) in enumerate(zip(tensors, owners, strict=True)):
        if tensor.numel() == 0:
            continue
        kind = (owner, tensor.dtype, tensor.device, stripes[position] if stripes else 0)
        place = "cpu" if tensor.is_cpu else "gpu"
        alone = tensor.nbytes >= _ALONE_FROM_BYTES[place]
        bucket = None if alone else filling.get(kind)
        if bucket is None or bucket.nbytes >= _PACKED_UP_TO_BYTES[place]:
            buckets.append(bucket := Bucket(*kind))
            if not alone:
                filling[kind] = bucket
        bucket.members.append(position)
        bucket.layouts.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        bucket.numel += tensor.numel()
    return sorted(buckets, key=lambda bucket: bucket.members[-1])


def coalesce(buckets: Sequence[Bucket], ranks: int) -> list[Message]:
    """Join the buckets of each stripe on a GPU, if its owners have about as much. The order is by last members."""
    alike = defaultdict[object, list[Bucket]](list)
    for bucket in buckets:
        alike[bucket.stripe, bucket.dtype, bucket.device].append(bucket)
    messages: list[Message] = []
    for stripe in (Stripe(each, ranks) for each in alike.values()):
        messages += [stripe] if stripe.device.type != "cpu" and stripe.is_even else stripe.buckets
    return sorted(messages, key=lambda message: max(message.members))


def goes_direct(group: Group, messages: Sequence[Message], shared: SharedMemoryBuffer | None) -> bool:
    """Whether to send from worker to worker, rather than with one collective for each message."""
    if any(message.device.type != "cpu" for message in messages):
        return False
    buckets = [bucket for message in messages for bucket in message.buckets]
    has_many_owners = group.size - 1 <= len({each.owner for each in buckets}) * _MAX_DIRECT_PEERS_PER_OWNER
    return (
        bool(shared) or has_many_owners or sum(each.nbytes for each in buckets) < _ALWAYS_DIRECT_BELOW_BYTES
    )
