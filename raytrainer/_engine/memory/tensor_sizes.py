"""Reads the sizes of a task's tensors, and of their gradients and optimizer state."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from raytrainer._engine.introspection import is_dense, is_sole_user_of_storage
from raytrainer._engine.memory.state_sizes import state_bytes
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.fully_sharded.building import placement_of
from raytrainer._engine.strategies.replicated.owned_optimizers import sparse_weights

Place = Literal["device", "host"]
"""An accelerator's memory, or the machine's. A CPU worker has everything on the host."""


@dataclass(frozen=True)
class TensorSize:
    """A parameter or a buffer. The sizes are in bytes, for the whole tensor."""

    name: str
    place: Place | None
    """None if it is on another accelerator than the worker's."""
    weight: int
    is_exact: bool
    """False if it may take less than `weight`, as a view, a quantized tensor or a mapped file does."""
    trainable: bool = False
    gradient: int = 0
    """While it is trainable. A sparse gradient's size depends on the data, and counts as 0."""
    state: int = 0
    optimizer: str | None = None
    master: int = 0
    """The float32 copy that its owners keep, if it is held in bfloat16."""


def tensor_sizes(
    task: nn.Module, optimizers: Mapping[str, NamedOptimizer], device: torch.device, rounded: Collection[str]
) -> list[TensorSize]:
    """The optimizers must be as `configure_optimizers` returned them. The `rounded` parameters have masters."""
    sparse = sparse_weights(task, optimizers.values())
    state, holders = Counter[int](), {}
    for named in optimizers.values():
        for group in named.optimizer.param_groups:
            for each in group["params"]:
                state[id(each)] += state_bytes(named.optimizer, group, each, sparse=id(each) in sparse)
                holders[id(each)] = named.name
    parameters = [
        TensorSize(
            name,
            _place(placement_of(each), device),
            _bytes(each),
            _is_exact(each),
            each.requires_grad,
            0 if id(each) in sparse else _bytes(each),
            state[id(each)],
            holders.get(id(each)),
        )
        for name, each in parameters_of(task).items()
    ]
    numels = {name: each.numel() for name, each in parameters_of(task).items() if name in rounded}
    parameters = [
        _with_master(each, numels[each.name]) if each.name in numels else each for each in parameters
    ]
    return parameters + [
        TensorSize(name, _place(each.device, device), _bytes(each), _is_exact(each))
        for name, each in task.named_buffers()
    ]


def _with_master(built: TensorSize, numel: int) -> TensorSize:
    half, master = numel * torch.bfloat16.itemsize, numel * torch.float32.itemsize
    return replace(
        built, weight=half, gradient=half, state=built.state * master // built.weight, master=master
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize if is_dense(tensor) and not nn.parameter.is_lazy(tensor) else 0


def _is_exact(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not is_dense(tensor):
        return False
    storage = tensor.untyped_storage()
    # A storage that can't be resized may be a file, which takes no memory unless it is written to.
    may_be_a_file = tensor.is_cpu and not storage.resizable() and not tensor.requires_grad
    return storage.nbytes() >= tensor.nbytes and is_sole_user_of_storage(tensor) and not may_be_a_file


def _place(placement: torch.device, device: torch.device) -> Place | None:
    if placement.type == "cpu":
        return "host"
    return "device" if (placement.type, placement.index or 0) == (device.type, device.index or 0) else None
