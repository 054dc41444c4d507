"""Wrappers for the metrics whose value would depend on how a split is cut into pieces."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, classification
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers.abstract import WrapperMetric

_SOFTMAXED = (
    classification.MulticlassPrecisionRecallCurve,
    classification.MulticlassCalibrationError,
    classification.MulticlassHingeLoss,
)


class Replayed(Metric):
    """For a metric that doesn't say how its states merge: it keeps the arguments, and counts them at the end."""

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
        for args, kwargs in self.calls:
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


def exact_with_logits(metric: Any, parts: Iterable[Any]) -> Any:
    """`parts` are the metric's sub-metrics. One that isn't torchmetrics' own may mean anything by a score."""
    kinds = [type(part) for part in parts if not isinstance(part, WrapperMetric | CompositionalMetric)]
    if not all(kind.__module__.startswith(classification.__name__) for kind in kinds):
        return metric
    if any(kind.__name__.startswith(("Binary", "Multilabel")) for kind in kinds):
        return _BothWays(metric, torch.sigmoid)
    if any(issubclass(kind, _SOFTMAXED) for kind in kinds):
        return _BothWays(metric, partial(torch.softmax, dim=1))
    return metric
