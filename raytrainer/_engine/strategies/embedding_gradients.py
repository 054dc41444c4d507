"""Has a CPU add a bfloat16 embedding's gradient in float32, as a GPU does.

torch's CPU kernel adds in the weight's type, in which a thousand ones come to 256.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def sum_embedding_gradients_in_float32(task: nn.Module, weights: Iterable[nn.Parameter]) -> ExitStack:
    """Hook the embeddings that hold one of these weights. Closing the result removes the hooks."""
    on_cpu, hooks = {id(each) for each in weights if each.is_cpu}, ExitStack()
    for module in task.modules():
        is_plain = isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward
        if is_plain and not on_cpu.isdisjoint(map(id, module.parameters(recurse=False))):
            hooks.enter_context(module.register_forward_hook(_look_up_again, prepend=True, with_kwargs=True))
    return hooks


def _look_up_again(module: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    """The values are the same. Only the backward pass differs."""
    if not output.requires_grad:
        return output
    indices = args[0] if args else kwargs["input"]
    wide = F.embedding(
        indices, module.weight.float(), module.padding_idx, scale_grad_by_freq=module.scale_grad_by_freq
    )
    return wide.to(output.dtype)
