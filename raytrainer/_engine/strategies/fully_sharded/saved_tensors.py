"""Keeps the autograd graph from holding gathered weights between the forward and the backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from raytrainer._engine.introspection import cast_parameter_of, is_dense, storage_id, version_of
from raytrainer._engine.strategies.fully_sharded.weight import ShardedWeight


class _SavedView(NamedTuple):
    """A view of a weight, or of the copy that autocast has made of it."""

    weight: ShardedWeight
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _SavedTensor(NamedTuple):
    tensor: torch.Tensor
    version: int


def saving_references(
    weight_in: Callable[[int], ShardedWeight | None], fetch: Callable[[ShardedWeight], torch.Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """Inside, autograd saves a reference in place of a weight, and calls `fetch` once it needs the values.

    `weight_in` finds the gathered weight that a storage holds.
    """

    def source_of(tensor: torch.Tensor) -> ShardedWeight | None:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not is_dense(tensor) or tensor.is_complex():
            return None
        if weight := weight_in(storage_id(tensor)):
            return weight if tensor.dtype == weight.layout.dtype else None
        device = tensor.device.type
        by_autocast = torch.is_autocast_enabled(device) and tensor.dtype == torch.get_autocast_dtype(device)
        parameter = cast_parameter_of(tensor) if by_autocast else None
        return weight_in(storage_id(parameter)) if type(parameter) is nn.Parameter else None

    def pack(tensor: torch.Tensor) -> _SavedView | _SavedTensor:
        if weight := source_of(tensor):
            return _SavedView(
                weight, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
            )
        return _SavedTensor(tensor.detach(), version_of(tensor))

    def unpack(saved: _SavedView | _SavedTensor) -> torch.Tensor:
        if isinstance(saved, _SavedView):
            return fetch(saved.weight).to(saved.dtype).as_strided(saved.shape, saved.stride, saved.offset)
        if version_of(saved.tensor) != saved.version:  # torch leaves out this check wherever hooks are set.
            raise RuntimeError(
                f"A tensor of shape {tuple(saved.tensor.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation."
            )
        return saved.tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
