"""torchmetrics objects, merged over the workers and over restarts.

torchmetrics' own sync needs a default process group and equal work on every rank. Merging states
needs its private `_reductions` and `_update_count`, which are used nowhere else.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from raytrainer import _codec
from raytrainer._engine.batches import move
from raytrainer._engine.group import Group
from raytrainer._errors import TaskError

Partial = dict[str, dict[str, Any]]
"""One worker's state of one metric: the states of each of its sub-metrics, by module path."""


def check_metrics(metrics: Any) -> dict[str, Any]:
    if not hasattr(metrics, "items"):
        raise TaskError(f"configure_metrics returned a {type(metrics).__name__}. Return a dict of metrics.")
    for name, metric in metrics.items():
        if name == "loss" or not isinstance(metric, torch.nn.Module) or not _leaves(metric):
            raise TaskError(
                f"configure_metrics has a {type(metric).__name__} under {name!r}. Use torchmetrics objects, "
                "under any names but 'loss'."
            )
    return dict(metrics.items())


class MetricSet:
    """The metrics of one split. A key is a metric's name, behind the prefix of its `minimize` call."""

    def __init__(self, templates: Mapping[str, Any], device: torch.device, group: Group) -> None:
        self._templates, self._device, self._group = templates, device, group
        self._live: dict[tuple[str, str], Any] = {}
        self._inherited: list[tuple[tuple[str, str], Partial]] = []

    @torch.no_grad()
    def update(self, prefix: str, entries: Mapping[str, Any]) -> None:
        for name, arguments in entries.items():
            if (prefix, name) not in self._live:
                self._live[prefix, name] = self._fresh(name)
            metric, arguments = self._live[prefix, name], detach(arguments)
            if isinstance(arguments, Mapping):
                metric.update(**arguments)
            else:
                metric.update(*arguments if isinstance(arguments, tuple) else (arguments,))

    def partials(self) -> list[tuple[tuple[str, str], Partial]]:
        """What this worker has counted, in a form that any other worker can take over."""
        return self._inherited + [(key, _state_of(metric)) for key, metric in self._live.items()]

    def inherit(self, partials: list[tuple[tuple[str, str], Partial]]) -> None:
        """Go on counting from the first partial of each metric, so that its sums keep their order."""
        for key, partial in partials:
            if key in self._live:
                self._inherited.append((key, partial))
            elif key[1] in self._templates:
                self._live[key] = self._fresh(key[1])
                for path, leaf in _leaves(self._live[key]).items():
                    for name, state in move(partial[path], self._device).items():
                        setattr(leaf, name, state)

    def set_aside(self) -> None:
        """Keep what was counted apart, so that the merge adds the same pieces whoever counted them."""
        self._live, self._inherited = {}, self.partials()

    def reset(self) -> None:
        self._live, self._inherited = {}, []

    def compute(self) -> dict[str, float]:
        """Over everything that all workers counted. Only rank 0 gets values."""
        if not self._templates:
            return {}
        shared = self._group.share_bytes(_codec.dumps(self.partials(), "metrics"))
        merged: dict[tuple[str, str], list[Partial]] = {}
        for payload in shared if self._group.rank == 0 else ():
            for key, partial in _codec.loads(payload):
                merged.setdefault(key, []).append(move(partial, self._device))
        values: dict[str, float] = {}
        for (prefix, name), partials in merged.items():
            values |= _flatten(prefix + name, _compute(self._fresh(name), partials))
        return values

    def _fresh(self, name: str) -> Any:
        from raytrainer._engine import exact_metrics  # it imports torchmetrics, which is slow

        metric = copy.deepcopy(self._templates[name])
        metric.reset()
        return exact_metrics.made_exact(metric, _leaves(metric).values(), _merges(metric)).to(self._device)


def detach(arguments: Any) -> Any:
    if isinstance(arguments, torch.Tensor):
        half = arguments.dtype in (torch.float16, torch.bfloat16)
        return arguments.detach().float() if half else arguments.detach()
    if isinstance(arguments, Mapping):
        return {key: detach(value) for key, value in arguments.items()}
    if isinstance(arguments, list | tuple):
        return (list if isinstance(arguments, list) else tuple)(map(detach, arguments))
    return arguments


def _leaves(metric: torch.nn.Module) -> dict[str, Any]:
    return {path: module for path, module in metric.named_modules() if hasattr(module, "_reductions")}


def _merges(metric: torch.nn.Module) -> bool:
    return all(
        join or isinstance(getattr(leaf, name), list)
        for leaf in _leaves(metric).values()
        for name, join in leaf._reductions.items()
    )


def _state_of(metric: Any) -> Partial:
    for part in metric.modules():
        if hasattr(part, "compute_groups"):
            part.values(copy_state=False)  # a collection updates one member of each group until asked
    return {
        path: {name: _joined(leaf, name, state) for name, state in leaf.metric_state.items()}
        for path, leaf in _leaves(metric).items()
    }


def _joined(leaf: Any, name: str, state: Any) -> Any:
    """Join a list that will be concatenated anyway, so that a save doesn't write thousands of tensors."""
    join = leaf._reductions[name]
    concatenates = getattr(join, "__name__", "") == "dim_zero_cat"
    return [join(state)] if concatenates and isinstance(state, list) and state else state


def _compute(metric: Any, partials: list[Partial]) -> Any:
    for path, leaf in _leaves(metric).items():
        for name, join in leaf._reductions.items():
            states = [partial[path][name] for partial in partials]
            if isinstance(states[0], list):
                items = [item for state in states for item in state]
                setattr(leaf, name, join(items) if join and items else items)
            elif len(states) == 1:
                setattr(leaf, name, states[0])
            else:
                setattr(leaf, name, join(torch.stack(states)))
        leaf._update_count = 1
    return metric.compute()


def _flatten(key: str, value: Any) -> dict[str, float]:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for name, part in parts for k, v in _flatten(f"{key}/{name}", part).items()}
    return {key: float(value)}
