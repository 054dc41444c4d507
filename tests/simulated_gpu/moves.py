"""Lets `.data` move a tensor between the CPU and the simulated GPU, as it does with CUDA.

So `Module.to` keeps its parameters, and with them their ties.
"""

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from simulated_gpu.memory import is_on_gpu

_PLAIN = torch._C.TensorBase.data


def _crosses(tensor, value):
    return is_on_gpu(tensor) != is_on_gpu(value) and tensor.layout == value.layout == torch.strided


class _Data:
    __name__ = "data"

    def __get__(self, tensor, kind=None):
        return _PLAIN.__get__(tensor, kind)

    def __set__(self, tensor, value):
        if has_torch_function_unary(tensor):
            handle_torch_function(self.__set__, (tensor,), tensor, value)
        elif _crosses(tensor, value):
            gradient = tensor.grad
            torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
            for registry in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (hooks := getattr(tensor, registry)) is not None:
                    setattr(tensor, registry, hooks)  # This registers them with the tensor's new insides.
        else:
            _PLAIN.__set__(tensor, value)


def install():
    compatible = torch._has_compatible_shallow_copy_type
    torch._has_compatible_shallow_copy_type = lambda one, other: (
        _crosses(one, other) or compatible(one, other)
    )
    torch.Tensor.data = _Data()
