"""Decides which parameters are sharded, and which of them are gathered together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from raytrainer._core.errors import TaskError
from raytrainer._engine.introspection import is_dense, is_sole_user_of_storage
from raytrainer._engine.names import is_compiled, parameters_of
from raytrainer._engine.task import Task

MIN_SHARDED_ELEMENTS = 100_000
"""A smaller tensor stays whole on every worker, since its messages would cost more than its memory."""
_MANY_WEIGHTS = 8


@dataclass(eq=False)
class Unit:
    """Parameters that are gathered together, when one of the `modules` is called or one of them is used."""

    modules: list[nn.Module] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


def large_parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for name, parameter in parameters_of(task).items()
        if not nn.parameter.is_lazy(parameter) and parameter.numel() >= MIN_SHARDED_ELEMENTS
    }


def reasons_to_stay_whole(task: nn.Module) -> dict[str, str]:
    """The large parameters that can't be sharded, each with the reason."""
    saved = set(map(id, task.state_dict(keep_vars=True).values()))
    reasons = {}
    for name, parameter in large_parameters(task).items():
        if type(parameter) is not nn.Parameter or not is_dense(parameter) or parameter.is_meta:
            reasons[name] = "it is not a plain dense tensor"
        elif id(parameter) not in saved:
            reasons[name] = "the state dict doesn't hold it as it is"
        elif parameter.stride() != torch.empty_like(parameter, device="meta").stride():
            reasons[name] = "it is a view of a larger tensor"
        elif not is_sole_user_of_storage(parameter):
            reasons[name] = "another tensor shares its memory"
    return reasons


def shardable_ids(task: nn.Module) -> set[int]:
    whole = reasons_to_stay_whole(task)
    return {id(parameter) for name, parameter in large_parameters(task).items() if name not in whole}


def find_units(task: Task, sharded: Mapping[str, nn.Parameter], *, divide_compiled: bool) -> list[Unit]:
    """The first unit is the root. It has the parameters that are in no other unit, or in several."""
    configured = _configured(task)
    modules = list(dict.fromkeys(_blocks(task, divide_compiled) if configured is None else configured))
    units = {module: Unit([module]) for module in modules}
    homes = defaultdict[int, set[Unit]](set)

    def assign(module: nn.Module, unit: Unit) -> None:
        unit = units.get(module, unit)
        for parameter in module.parameters(recurse=False):
            homes[id(parameter)].add(unit)
        for child in module.children():
            assign(child, unit)

    assign(task, root := Unit())
    for name, parameter in sharded.items():
        home, *others = homes[id(parameter)]
        (root if others else home).names.append(name)
    # To choose its fused path, torch's encoder looks at its first layer's weights without using them.
    for encoder in (
        each for each in task.modules() if isinstance(each, nn.TransformerEncoder) and each.layers
    ):
        for unit in {home for each in encoder.layers[0].parameters() for home in homes[id(each)]} - {root}:
            unit.modules.append(encoder)
    return [root, *(unit for unit in units.values() if unit.names)]


def warn_of_large_units(units: Iterable[Unit], sharded: Mapping[str, nn.Parameter]) -> list[str]:
    """A few large weights can't be divided any better, so only a unit of many counts."""
    total = sum(each.nbytes for each in sharded.values())
    return [
        f"{unit.names[0]} and {len(unit.names) - 1} more weights are gathered together, which is over half of the "
        "model. To save memory, return the model's blocks from configure_sharding."
        for unit in units
        if len(unit.names) >= _MANY_WEIGHTS and 2 * sum(sharded[name].nbytes for name in unit.names) > total
    ]


def _blocks(module: nn.Module, divide_compiled: bool) -> Iterator[nn.Module]:
    """The entries of the outermost `ModuleList`s and `Sequential`s."""
    if is_compiled(module) and not divide_compiled:
        yield module
    elif isinstance(module, nn.ModuleList | nn.Sequential):
        yield from _callable_entries(module)
    else:
        for child in module.children():
            yield from _blocks(child, divide_compiled)


def _callable_entries(container: nn.Module) -> Iterator[nn.Module]:
    for entry in container.children():
        if isinstance(entry, nn.ModuleList | nn.ModuleDict):
            yield from _callable_entries(entry)
        else:
            yield entry


def _configured(task: Task) -> list[nn.Module] | None:
    # A released task may have an attribute of this name, so the hook is read from the class.
    hook = type(task).configure_sharding
    returned: Any = hook(task) if callable(hook) else None
    if returned is None:
        return None
    modules, known = list(returned) if isinstance(returned, Iterable) else None, set(task.modules())
    if modules is None or not all(isinstance(each, nn.Module) and each in known for each in modules):
        raise TaskError(
            "configure_sharding must return a list of modules that belong to the task, such as "
            "list(self.model.layers), or None for the default."
        )
    return modules
