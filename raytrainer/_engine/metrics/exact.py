"""Wrappers for the metrics whose value would depend on how a split is cut into pieces."""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, classification
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import ClasswiseWrapper, MinMaxMetric

# These pass their arguments on unchanged.
_PASSING_ON = (ClasswiseWrapper, CompositionalMetric, MinMaxMetric)
_SOFTMAXED = (
    classification.MulticlassPrecisionRecallCurve,
    classification.MulticlassCalibrationError,
    classification.MulticlassHingeLoss,
)


class _Replayed(Metric):
    """It keeps the arguments, and counts them at the end, in one call if they can be joined."""

    calls: list[Any]
    __hash__ = object.__hash__  # Metric hashes its states

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self._fresh = partial(copy.deepcopy, metric)
        self.add_state("calls", [], dist_reduce_fx=None)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.calls.append((args, kwargs))

    def compute(self) -> Any:
        metric = self._fresh().to(self.device)
        try:
            calls = [_joined(self.calls)]
        except (KeyError, RuntimeError, TypeError, ValueError):
            # The batches may be padded to different lengths.
            calls = self.calls
        for args, kwargs in calls:
            metric.update(*args, **kwargs)
        return metric.compute()


class _BothWays(Metric):
    """torchmetrics takes a batch for probabilities if all its scores lie in [0, 1], and so misreads a
    micro-batch of logits that happen to. Counting both ways lets the whole split decide.
    """

    outside: torch.Tensor

    def __init__(self, metric: Any, squash: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.given, self.squashed, self._squash = metric, copy.deepcopy(metric), squash
        self.add_state("outside", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self.given.update(preds, *args, **kwargs)
        if preds.is_floating_point():
            self.outside += ((preds < 0) | (preds > 1)).sum()
            preds = self._squash(preds)
        self.squashed.update(preds, *args, **kwargs)

    def compute(self) -> Any:
        return (self.squashed if self.outside else self.given).compute()


def made_exact(metric: Any, parts: Collection[Any], merges: bool) -> Any:
    """`parts` are its sub-metrics, and `merges` is whether they all say how their states merge."""
    kinds = [type(part) for part in parts if type(part) not in _PASSING_ON]
    sigmoid = any(
        _is_stock(base) and base.__name__.startswith(("Binary", "Multilabel"))
        for k in kinds
        for base in k.__mro__
    )
    guesses = sigmoid or any(issubclass(kind, _SOFTMAXED) for kind in kinds)
    # Only for torchmetrics' own classes is it known what a score means.
    if not merges or (guesses and not all(map(_is_stock, kinds))):
        return _Replayed(metric)
    if guesses:
        return _BothWays(metric, torch.sigmoid if sigmoid else partial(torch.softmax, dim=1))
    return metric


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith(classification.__name__)


def _joined(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(values))
    if isinstance(first, dict):
        return {key: _joined([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*values, strict=True)))
    if isinstance(first, list):
        return [item for value in values for item in value]
    raise TypeError(f"a {type(first).__name__} has no rows")
