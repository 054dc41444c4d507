"""Cheap tests of tensors' values: whether they have changed, differ between workers, or are finite."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import xxhash

from raytrainer._comm.group import Group
from raytrainer._core import codec
from raytrainer._engine.introspection import is_dense
from raytrainer._engine.losses import to_floats

Key = TypeVar("Key")


def checksums(tensors: Mapping[str, torch.Tensor], group: Group) -> dict[str, float]:
    """A checksum of each dense tensor. It waits for the device, which may be waiting for the group."""
    sums = {name: checksum(tensor) for name, tensor in tensors.items() if is_dense(tensor) and tensor.numel()}
    with group.awaiting_peers():
        return dict(zip(sums, to_floats(list(sums.values())), strict=True))


def digest_of(value: Any, where: str) -> str:
    """A hash of any value that a checkpoint can hold. `where` names it in errors."""
    return xxhash.xxh3_64_hexdigest(codec.dumps(value, where))


def differing(digests: Mapping[str, float | str], group: Group) -> list[str]:
    """The names whose digests differ between the workers. All workers call this together."""
    first, *others = shares = group.share(digests)
    names = dict.fromkeys(name for share in shares for name in share)
    return [name for name in names if any(other.get(name) != first.get(name) for other in others)]


def not_finite(tensors: Mapping[Key, torch.Tensor], group: Group) -> list[Key]:
    """The keys of the tensors that hold a NaN or an infinity. Only those whose sum isn't finite are searched."""
    floats = {
        name: tensor.detach()
        for name, tensor in tensors.items()
        if is_dense(tensor) and tensor.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())
    }
    with group.awaiting_peers():
        sums = to_floats([tensor.sum().abs() for tensor in floats.values()])
    suspects = [name for name, total in zip(floats, sums, strict=True) if not math.isfinite(total)]
    return [name for name in suspects if not floats[name].isfinite().all()]


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The bits as integers, added with wrap-around, so the order of additions doesn't matter."""
    flat = tensor.detach().reshape(-1).contiguous()
    aligned = flat.nbytes % 4 == flat.storage_offset() * flat.itemsize % 4 == 0
    return flat.view(torch.int32 if aligned else torch.uint8).sum(dtype=torch.int32)
