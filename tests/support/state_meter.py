"""Measures how much optimizer state the simulated GPU holds at once."""

import weakref

import torch

from raytrainer._core.nested import leaves
from support.gpu import DEVICE, SIMULATED, simulation

_optimizers, _storages = weakref.WeakSet(), weakref.WeakSet()
_peak = 0


def watched(kind, *args, **kwargs):
    """Builds an optimizer whose state counts from the first line of its constructor."""
    optimizer = kind.__new__(kind)
    if SIMULATED:
        simulation.runtime.gpu.before_kernel = _measure
        _optimizers.add(optimizer)
    optimizer.__init__(*args, **kwargs)
    return optimizer


def take_peak():
    """The most bytes since the last call. It ends the watch on all optimizers so far."""
    global _peak
    peak, _peak = _peak, 0
    _optimizers.clear()
    _storages.clear()
    return peak


def _measure(args):
    """It looks past the tensors' class. A save's copy runs kernels too, and would otherwise wait for itself."""
    with torch._C.DisableTorchFunctionSubclass():
        _note_peak(args)


def _note_peak(args):
    """Memory that was once state counts until it is freed. Single numbers, such as step counts, don't."""
    global _peak
    if not _optimizers or not any(torch.is_tensor(each) and each.ndim for each in leaves(args[:1])):
        return
    for optimizer in _optimizers:
        for fields in vars(getattr(optimizer, "inner", optimizer)).get("state", {}).values():
            for value in fields.values() if isinstance(fields, dict) else ():
                for each in [value] if torch.is_tensor(value) else leaves(value):
                    if torch.is_tensor(each) and each.ndim and each.device.type == DEVICE.type:
                        _storages.add((each._values() if each.is_sparse else each).untyped_storage())
    _peak = max(_peak, sum(storage.nbytes() for storage in _storages))
