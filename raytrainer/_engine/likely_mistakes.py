"""Habits that are legal in a task, but rarely do what their author means."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrainer._engine.introspection import MODULE_ATTRIBUTES
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.optim.schedulers import chained

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def find_likely_mistakes(
    task: nn.Module, metrics: Mapping[str, Any], optimizers: Mapping[str, NamedOptimizer]
) -> list[str]:
    warnings, registered = [], set(task.modules())
    configured = {module for metric in metrics.values() for module in metric.modules()}
    returned = [each for named in optimizers.values() for each in chained(named.scheduler)]
    for path, module in task.named_modules():
        if hasattr(type(module), "metric_state") and module not in configured:
            warnings.append(
                f"The metric {path} is an attribute of the task, so it counts one worker's rows only and is "
                "never reset. Return it from configure_metrics instead."
            )
        for name, value in vars(module).items():
            if name not in MODULE_ATTRIBUTES and (problem := _problem_of(value, registered, returned)):
                warnings.append(problem.format(f"{path}.{name}".lstrip(".")))
    return warnings


def _problem_of(value: Any, registered: set[nn.Module], schedulers: list[Any]) -> str | None:
    """A warning, with `{}` for the attribute's name."""
    if isinstance(value, _GENERATORS):
        return (
            "The random generator {} starts over when the workers change, and what it gives depends on their "
            "number. Use the global generators of torch, NumPy or random, which are seeded for each micro-batch."
        )
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler) and value not in schedulers:
        return "The scheduler {} is not saved. Return it from configure_optimizers, beside its optimizer."
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if any(_is_stray(item, registered) for item in items):
        return (
            f"The modules in {{}} are neither trained, moved nor saved, since it is a plain {type(value).__name__}. "
            "Use nn.ModuleList or nn.ModuleDict."
        )
    return None


def _is_stray(item: Any, registered: set[nn.Module]) -> bool:
    return (
        isinstance(item, nn.Module)
        and item not in registered
        and any(p.requires_grad for p in item.parameters())
    )
