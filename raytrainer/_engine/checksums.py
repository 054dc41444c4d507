"""Cheap tests of tensors' values: whether they have changed, differ between workers, or are finite."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch

from raytrainer._comm.group import Group
from raytrainer._engine.introspection import is_dense
from raytrainer._engine.losses import to_floats

Key = TypeVar("Key")


def checksums(tensors: Mapping[str, torch.Tensor], group: Group) -> dict[str, float]:
    """Of those that are dense. The device may still be waiting for the group's messages."""
    sums = {
        name: _checksum(tensor) for name, tensor in tensors.items() if is_dense(tensor) and tensor.numel()
    }
    with group.awaiting_peers():
        return dict(zip(sums, to_floats(list(sums.values())), strict=True))


def differing(digests: Mapping[str, float | str], group: Group) -> list[str]:
    """The names whose digest is not the same on all workers, who call this together."""
    first, *others = shares = group.share(digests)
    names = dict.fromkeys(name for share in shares for name in share)
    return [name for name in names if any(other.get(name) != first.get(name) for other in others)]


def not_finite(tensors: Mapping[Key, torch.Tensor], group: Group) -> list[Key]:
    """A sum needs no memory, and is finite only if all values are. It may overflow, so it only picks suspects."""
    floats = {
        name: tensor.detach()
        for name, tensor in tensors.items()
        if is_dense(tensor) and tensor.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())
    }
    with group.awaiting_peers():
        sums = to_floats([tensor.sum().abs() for tensor in floats.values()])
    suspects = [name for name, total in zip(floats, sums, strict=True) if not math.isfinite(total)]
    return [name for name in suspects if not floats[name].isfinite().all()]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The bits as integers, added with wrap-around, so the order of additions doesn't matter."""
    flat = tensor.detach().reshape(-1).contiguous()
    aligned = flat.nbytes % 4 == flat.storage_offset() * flat.itemsize % 4 == 0
    return flat.view(torch.int32 if aligned else torch.uint8).sum(dtype=torch.int32)
