"""Adds up the gradients that arrive for one shard."""

from typing import Protocol

import torch

from raytrainer._engine.strategies import tree


class GradientSum(Protocol):
    def add(self, micro_batch: int, gradient: torch.Tensor, complete: int) -> None:
        """The sum may overwrite `gradient`. No more will come from the micro-batches before `complete`."""

    def total(self) -> torch.Tensor: ...


class RunningSum:
    """Adds them as they come, in the type `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._total: torch.Tensor | None = None

    def add(self, micro_batch: int, gradient: torch.Tensor, complete: int) -> None:
        self._total = _alone(gradient.to(self._dtype)) if self._total is None else self._total.add_(gradient)

    def total(self) -> torch.Tensor:
        assert self._total is not None, "no gradient has arrived"
        return self._total


class TreeSum:
    """Adds them along the tree of `bitwise`. If they come in order, it holds one sum for each level at most."""

    def __init__(self) -> None:
        self._sums: dict[range, torch.Tensor] = {}

    def add(self, micro_batch: int, gradient: torch.Tensor, complete: int) -> None:
        self._sums[range(micro_batch, micro_batch + 1)] = gradient
        for known in sorted(self._sums, key=lambda known: known.start):
            if known.start <= complete:
                complete = max(complete, known.stop)
        for subtree in tree.whole_subtrees(range(complete)):
            tree.merge(self._sums, subtree)

    def total(self) -> torch.Tensor:
        return tree.total_of(self._sums).add_(0.0)


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A slice would keep its whole tensor in memory."""
    return tensor.clone() if tensor.nbytes < tensor.untyped_storage().nbytes() else tensor
