"""Adds up sparse gradients at their owner. They travel as indices and values, and stay on their device."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch

from raytrainer._comm.group import Group

RowCounts = list[tuple[int, int | None]]
"""Each gradient's micro-batch, and how many rows it holds. None stands for a dense one, as a tied layer gives."""


def coalesced(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce() if gradient.is_sparse else gradient


def count_rows(gradients: Mapping[int, torch.Tensor]) -> RowCounts:
    return [(index, len(each.values()) if each.is_sparse else None) for index, each in gradients.items()]


def sum_at_owner(
    group: Group,
    gradients: Mapping[int, torch.Tensor],
    counts: Sequence[RowCounts],
    weight: torch.Tensor,
    owner: int,
) -> torch.Tensor | None:
    """All workers call it together, with their coalesced gradients of `weight` and every rank's `counts`."""
    if group.size > 1 and any(counts):
        expected = counts if group.rank == owner else [[] for _ in counts]
        rows = [[count for _, count in each] for each in expected]
        gathered = _gather(group, list(gradients.values()), rows, weight, owner)
        gradients = dict(zip([index for each in expected for index, _ in each], gathered, strict=True))
    return reduce(_add, [gradients[index] for index in sorted(gradients)]) if gradients else None


def _gather(
    group: Group,
    gradients: Sequence[torch.Tensor],
    counts: Sequence[Sequence[int | None]],
    weight: torch.Tensor,
    owner: int,
) -> list[torch.Tensor]:
    def to_owner(
        parts: list[torch.Tensor], lengths: list[list[int]], dtype: torch.dtype
    ) -> list[torch.Tensor]:
        outgoing = [parts if rank == owner else [] for rank in range(group.size)]
        return group.all_to_all(outgoing, lengths, dtype, weight.device)

    total, width = weight.shape
    indices = to_owner(
        [gradient.indices() for gradient in gradients if gradient.is_sparse],
        [[rows or 0 for rows in each] for each in counts],
        torch.int64,
    )
    values = to_owner(
        [gradient.values() if gradient.is_sparse else gradient for gradient in gradients],
        [[width * (total if rows is None else rows) for rows in each] for each in counts],
        weight.dtype,
    )
    return [
        flat.view_as(weight)
        if rows is None
        else torch.sparse_coo_tensor(
            index[None], flat.view(rows, width), weight.shape, is_coalesced=True, check_invariants=False
        )
        for rows, index, flat in zip([rows for each in counts for rows in each], indices, values, strict=True)
    ]


def _add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """torch adds a sparse tensor to a dense one only in that order."""
    return coalesced(right + left if left.is_sparse else left + right)
