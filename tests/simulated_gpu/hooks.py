"""Carries a hook's exception past autograd, where a back end in Python would abort the process on it."""

import torch

_errors = []


def install():
    register, backward = torch.Tensor.register_post_accumulate_grad_hook, torch.Tensor.backward

    def register_guarded(tensor, hook):
        def guarded(parameter):
            try:
                hook(parameter)
            except Exception as error:
                _errors.append(error)

        return register(tensor, guarded)

    def init_guarded(hooks, pack, unpack, init=torch.autograd.graph.saved_tensors_hooks.__init__):
        def guarded(saved):
            packed, shape, dtype, device = saved
            try:
                return unpack(packed)
            except Exception as error:
                _errors.append(error)
                return torch.zeros(shape, dtype=dtype, device=device)

        init(hooks, lambda tensor: (pack(tensor), tensor.shape, tensor.dtype, tensor.device), guarded)

    def backward_then_raise(*args, **kwargs):
        try:
            backward(*args, **kwargs)
            if _errors:
                raise _errors[0]
        finally:
            _errors.clear()

    torch.autograd.graph.saved_tensors_hooks.__init__ = init_guarded
    torch.Tensor.register_post_accumulate_grad_hook, torch.Tensor.backward = (
        register_guarded,
        backward_then_raise,
    )
