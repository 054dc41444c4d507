"""The size of the state that torch's optimizers keep for a parameter."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import optim

Settings = Mapping[str, Any]

# How many tensors of the parameter's size each one keeps. A subclass may keep others, so it counts as unknown.
_COPIES: dict[type, Callable[[Settings], int]] = {
    optim.ASGD: lambda _: 1,
    optim.Adadelta: lambda _: 2,
    optim.Adagrad: lambda _: 1,
    optim.Adam: lambda group: 2 + bool(group["amsgrad"]),
    optim.AdamW: lambda group: 2 + bool(group["amsgrad"]),
    optim.Adamax: lambda _: 2,
    optim.Muon: lambda _: 1,
    optim.NAdam: lambda _: 2,
    optim.RAdam: lambda _: 2,
    optim.RMSprop: lambda group: 1 + bool(group["momentum"]) + bool(group["centered"]),
    optim.Rprop: lambda _: 2,
    optim.SGD: lambda group: int(bool(group["momentum"])),
    optim.SparseAdam: lambda _: 2,
}


def has_known_state(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in (*_COPIES, optim.Adafactor)


def state_bytes(optimizer: optim.Optimizer, group: Settings, parameter: torch.Tensor, *, sparse: bool) -> int:
    """The bytes of state for one parameter of `group`, or 0 if unknown. `sparse` describes its gradient."""
    kind, shape, elements = type(optimizer), parameter.shape, parameter.numel()
    if kind is optim.Adafactor:  # It keeps the means of a matrix's rows and columns.
        kept = elements // shape[-1] + elements // shape[-2] if len(shape) > 1 and elements else elements
        return kept * parameter.itemsize
    if kind not in _COPIES or (kind is optim.SGD and sparse):  # SGD's momentum is as sparse as the gradients.
        return 0
    return _COPIES[kind](group) * elements * parameter.itemsize
