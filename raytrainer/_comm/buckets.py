"""Tensors grouped into messages: large ones travel alone and uncopied, small ones packed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from raytrainer._comm.group import Group
from raytrainer._comm.rounds import Round
from raytrainer._comm.shared_memory import SharedMemoryBuffer

_ALONE_FROM_BYTES = 1 << 19
_PACKED_UP_TO_BYTES = 1 << 22
# gloo's send and receive beat its collectives, but a sole owner would need a buffer for every peer.
_MAX_DIRECT_PEERS_PER_OWNER = 3


@dataclass(eq=False)
class Bucket:
    owner: int
    dtype: torch.dtype
    device: torch.device
    members: list[int] = field(default_factory=list)
    """Positions in the list of tensors that the buckets were made for."""
    shapes: list[torch.Size] = field(default_factory=list)
    numel: int = 0

    def empty(self, device: torch.device | None = None) -> torch.Tensor:
        return torch.empty(self.numel, dtype=self.dtype, device=device or self.device)

    def inbox(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A tensor in which to receive new values for `tensors`. A lone contiguous tensor takes them in place."""
        return tensors[0].view(-1) if len(tensors) == 1 and tensors[0].is_contiguous() else self.empty()

    def pack(self, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """One flat tensor, with zeros for those that are None. A lone contiguous tensor is not copied."""
        parts = [
            torch.zeros(shape.numel(), dtype=self.dtype, device=self.device) if t is None else t.reshape(-1)
            for t, shape in zip(tensors, self.shapes, strict=True)
        ]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def unpack(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def make_buckets(tensors: Sequence[torch.Tensor], owners: Sequence[int]) -> list[Bucket]:
    """Group tensors by owner, type and device. The buckets are ordered by their last members."""
    buckets: list[Bucket] = []
    filling: dict[tuple[int, torch.dtype, torch.device], Bucket] = {}
    for position, (tensor, owner) in enumerate(zip(tensors, owners, strict=True)):
        if tensor.numel() == 0:
            continue
        kind = (owner, tensor.dtype, tensor.device)
        alone = tensor.nbytes >= _ALONE_FROM_BYTES
        bucket = None if alone else filling.get(kind)
        if bucket is None or bucket.numel * tensor.itemsize >= _PACKED_UP_TO_BYTES:
            buckets.append(bucket := Bucket(*kind))
            if not alone:
                filling[kind] = bucket
        bucket.members.append(position)
        bucket.shapes.append(tensor.shape)
        bucket.numel += tensor.numel()
    return sorted(buckets, key=lambda bucket: bucket.members[-1])


def goes_direct(group: Group, buckets: Sequence[Bucket], shared: SharedMemoryBuffer | None) -> bool:
    """Whether to use a `Round`, rather than one collective per bucket."""
    owners = len({bucket.owner for bucket in buckets})
    on_cpu = all(bucket.device.type == "cpu" for bucket in buckets)
    return on_cpu and (shared is not None or group.size - 1 <= owners * _MAX_DIRECT_PEERS_PER_OWNER)


def publish(
    group: Group,
    buckets: Sequence[Bucket],
    tensors: Sequence[torch.Tensor],
    shared: SharedMemoryBuffer | None = None,
) -> None:
    """Overwrite everyone's `tensors` with their owners'."""
    members = {bucket: [tensors[position] for position in bucket.members] for bucket in buckets}
    awaited = [bucket for bucket in buckets if bucket.owner != group.rank]
    if goes_direct(group, buckets, shared):
        messages = Round(group, shared)
        for tag, bucket in enumerate(buckets, start=1):
            if bucket.owner == group.rank:
                messages.send(bucket.pack(members[bucket]), group.peers, tag)
            else:
                messages.expect(bucket, bucket.owner, tag, partial(bucket.inbox, members[bucket]))
        arrivals = messages.finish()
    else:
        flats = {b: b.pack(members[b]) if b.owner == group.rank else b.inbox(members[b]) for b in buckets}
        group.wait([group.broadcast(flat, bucket.owner) for bucket, flat in flats.items()])
        arrivals = [flats[bucket] for bucket in awaited]
    for bucket, flat in zip(awaited, arrivals, strict=True):
        if flat.data_ptr() != members[bucket][0].data_ptr():
            for member, value in zip(members[bucket], bucket.unpack(flat), strict=True):
                member.copy_(value)


def broadcast(group: Group, tensors: Sequence[torch.Tensor], source: int) -> None:
    if group.size > 1:
        publish(group, make_buckets(tensors, [source] * len(tensors)), [t.detach() for t in tensors])
