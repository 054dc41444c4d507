"""Keeps the state that an optimizer's constructor makes, as Adagrad's does, from piling up on the GPU."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from raytrainer._core.device import is_gpu
from raytrainer._engine.optim.offload.host_state import AliasCheck, EarlyCopy, is_offloadable, replace_state


class EarlyOffload(TorchFunctionMode):
    """Inside, a parameter's state moves to the host as soon as the code turns to another parameter.

    Only what lies in an optimizer's `state` moves. Other tensors, such as an average of the weights, stay.
    """

    def __init__(self) -> None:
        super().__init__()
        self._optimizers: list[Optimizer] = []
        self._parameter: nn.Parameter | None = None
        self._aliases = AliasCheck()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], nn.Parameter) and args[0] is not self._parameter:
            self._note_callers()
            self._offload()
            self._parameter = args[0]
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            self._offload()

    def _note_callers(self) -> None:
        """Until its constructor returns, an optimizer can be found only on the call stack."""
        frame = inspect.currentframe()
        while frame:
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
            if isinstance(caller, Optimizer) and caller not in self._optimizers:
                self._optimizers.append(caller)
            frame = frame.f_back

    def _offload(self) -> None:
        for optimizer in self._optimizers:
            if self._parameter is not None:
                self._offload_state(optimizer, self._parameter)

    def _offload_state(self, optimizer: Optimizer, parameter: nn.Parameter) -> None:
        def to_host(tensor: torch.Tensor) -> torch.Tensor:
            self._aliases.note(optimizer, parameter, tensor)
            return tensor.detach().cpu().as_subclass(EarlyCopy)

        replace_state([vars(optimizer).get("state", {})], parameter, _is_plain_gpu_state, to_host)


def _is_plain_gpu_state(value: Any) -> bool:
    return (
        type(value) is torch.Tensor and is_offloadable(value) and is_gpu(value.device) and not value.is_sparse
    )
