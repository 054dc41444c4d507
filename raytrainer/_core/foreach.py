"""Operations on many tensors in one call, which saves Python's overhead and kernel launches.

torch's functions for this are private, and are used nowhere else.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

# CUDA has no joined copy for some of the rarer types.
_JOINED_DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
)


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join tensors of one type into a flat one. A lone contiguous tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of `flat` with the shapes of the tensors in `like`."""
    return list(torch._utils._unflatten_dense_tensors(flat, like))


def is_plain(one: torch.Tensor, other: torch.Tensor) -> bool:
    return type(one) is type(other) is torch.Tensor and not (one.is_quantized or one.requires_grad)


def copy_pairs(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each pair's second tensor into its first."""
    groups = defaultdict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]](lambda: ([], []))
    for target, source in pairs:
        if is_plain(target, source) and (dtype := target.dtype) in _JOINED_DTYPES:
            targets, sources = groups[dtype, target.device]
            targets.append(target)
            sources.append(source)
        else:
            target.detach().copy_(source)
    for targets, sources in groups.values():
        torch._foreach_copy_(targets, sources)
