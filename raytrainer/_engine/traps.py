"""Habits that are legal in a task, but rarely do what their author means."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def find_traps(task: nn.Module, metrics: Mapping[str, Any]) -> list[str]:
    traps, registered = [], set(task.modules())
    configured = {module for metric in metrics.values() for module in metric.modules()}
    for path, module in task.named_modules():
        if hasattr(type(module), "metric_state") and module not in configured:
            traps.append(
                f"The metric {path} is an attribute of the task, so it counts one worker's rows only and is "
                "never reset. Return it from configure_metrics instead."
            )
        for name, value in vars(module).items():
            items = (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else ()
            )
            if name not in _OF_EVERY_MODULE and any(_is_stray(item, registered) for item in items):
                traps.append(
                    f"The modules in {f'{path}.{name}'.lstrip('.')} are neither trained, moved nor saved, since "
                    f"it is a plain {type(value).__name__}. Use nn.ModuleList or nn.ModuleDict."
                )
    return traps


def _is_stray(item: Any, registered: set[nn.Module]) -> bool:
    return (
        isinstance(item, nn.Module)
        and item not in registered
        and any(p.requires_grad for p in item.parameters())
    )
