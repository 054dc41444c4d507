"""The class that a parameter has while its values are on other workers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from raytrainer._core.nested import leaves
from raytrainer._engine.introspection import PRIVATE_PROPERTIES, function_name
from raytrainer._engine.names import never_compiled

_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "grad", "grad_fn", "requires_grad"),
    *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"),
)
_NEED_NO_VALUES = frozenset(
    {f"{name}.{access}" for name in (*_PROPERTIES, *PRIVATE_PROPERTIES) for access in ("__get__", "__set__")}
    | {"size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "get_device"}
    | {"is_floating_point", "is_complex", "is_inference", "requires_grad_"}
    | {"register_hook", "register_post_accumulate_grad_hook"}
    | {f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")}
    | {f"{name}_like" for name in ("empty", "zeros", "ones", "full")}
)
_NEED_THE_LAYOUT = frozenset({"stride", "is_contiguous"})


def absent_parameter_class(
    fetch: Callable[[list[torch.Tensor]], bool], layout_of: Callable[[torch.Tensor], torch.Tensor]
) -> type[nn.Parameter]:
    """A call that needs values first passes its tensors to `fetch`, which returns whether any of them was absent."""

    class AbsentParameter(nn.Parameter):
        @classmethod
        @never_compiled
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = function_name(func), kwargs or {}
            if name in _NEED_THE_LAYOUT:
                return func(layout_of(args[0]), *args[1:], **kwargs)
            if name == "copy_" and args[0] is args[1]:  # This is how `load_state_dict` passes over it.
                return args[0]
            tensors = [] if name in _NEED_NO_VALUES else leaves([args, kwargs])
            if fetch([each for each in tensors if isinstance(each, nn.Parameter)]):
                return func(*args, **kwargs)
            return nn.Parameter.__torch_function__(func, types, args, kwargs)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            fetch([self])  # The copy gets the class that this has now.
            return nn.Parameter.__deepcopy__(self, memo)

    return AbsentParameter


def placeholder_like(layout: torch.Tensor, device: torch.device) -> torch.Tensor:
    """One element, repeated. It is a NaN, so that native code that reads it can't give a plausible result."""
    value = torch.nan if layout.is_floating_point() or layout.is_complex() else 0
    return torch.full((), value, dtype=layout.dtype, device=device).expand(layout.shape)
