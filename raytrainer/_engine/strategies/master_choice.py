"""Decides which parameters `Plan.master_weights` holds in bfloat16, with a float32 master at their owners.

The choice reads only the task as it was built, so it is the same on every worker and in every mode.
"""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from raytrainer._engine.introspection import is_dense, storage_id
from raytrainer._engine.names import parameters_of
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.replicated.owned_optimizers import sparse_weights

# Their code combines a weight with their other float32 tensors, in ways that autocast doesn't cover.
_NEED_FLOAT32 = (
    nn.LayerNorm,
    nn.RMSNorm,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.EmbeddingBag,
    nn.Bilinear,
    ParametrizationList,
)


def names_with_masters(task: nn.Module, optimizers: Iterable[NamedOptimizer]) -> set[str]:
    """The trained parameters that are bfloat16 already, and the float32 ones that can become so."""
    optimizers = list(optimizers)
    trained = {id(each) for named in optimizers for each in named.parameters if each.requires_grad}
    saved = set(map(id, task.state_dict(keep_vars=True).values()))
    candidates = (trained & saved) - sparse_weights(task, optimizers) - _sharing_memory(task)
    need_float32 = {
        id(parameter)
        for module in task.modules()
        if isinstance(module, _NEED_FLOAT32) or _has_float32_buffers(module)
        for parameter in module.parameters(recurse=False)
    }

    def fits(parameter: nn.Parameter) -> bool:
        if parameter.dtype == torch.float32:  # Biases and scales are a tiny share of the bytes.
            return parameter.ndim > 1 and id(parameter) not in need_float32
        return parameter.dtype == torch.bfloat16

    return {
        name
        for name, each in parameters_of(task).items()
        if id(each) in candidates and _is_plain(each) and each.numel() and fits(each)
    }


def master_warnings(task: nn.Module, with_masters: Collection[str], updated: Collection[str]) -> list[str]:
    """Say where the setting doesn't do what its user expects."""
    lacking = [
        f"{name} is trained in half precision without a master weight, so small updates are lost. Build it in "
        "float32."
        for name, each in parameters_of(task).items()
        if name in updated and name not in with_masters and each.itemsize == 2
    ]
    if lacking or with_masters:
        return lacking[:1]
    return [
        "Plan.master_weights has no effect on this task. It applies to float32 matrices and bfloat16 parameters "
        "that are trained from the start."
    ]


def _has_float32_buffers(module: nn.Module) -> bool:
    """A module with children mostly keeps masks and tables there, not partners of its own weights."""
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(each.dtype == torch.float32 for each in module.buffers(recurse=False))


def _sharing_memory(task: nn.Module) -> set[int]:
    """The ids of the tensors that share memory with another of the task's. A cast would separate them."""
    attributes = [value for module in task.modules() for value in vars(module).values()]
    tensors = {id(each): each for each in [*task.parameters(), *task.buffers(), *attributes]}
    storages = {
        key: storage_id(each) for key, each in tensors.items() if _is_plain(each) and not each.is_meta
    }
    users = Counter(storages.values())
    return {key for key, storage in storages.items() if users[storage] > 1}


def _is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and is_dense(value)
