"""Lets a forward pass begin while the updated weights are still arriving from their owners.

A module waits for its weights when it is called. Until then each of them has another class, so that any other use
waits too. A weight that code might read past both is waited for at once.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from raytrainer._comm.publishing import Delivery
from raytrainer._engine.compilations import compilations
from raytrainer._engine.introspection import count_aliases, is_dense, storage_id
from raytrainer._engine.names import before_next_call, is_compiled
from raytrainer._engine.strategies.absent import absent_parameter_class

# A module with more than this share of the model leaves the waiting to its children.
_MAX_SHARE_AWAITED_TOGETHER = 1 / 8


class ArrivingWeights:
    def __init__(self, task: nn.Module) -> None:
        most = _MAX_SHARE_AWAITED_TOGETHER * _size_of(task)
        self._awaited_by = dict(_waiting_modules(task, most))
        self._deliveries: dict[torch.Tensor, list[Delivery]] = {}
        self._absent = absent_parameter_class(self._wait_for, self._arrived)
        self._lock = threading.RLock()
        self._cancel_calls: list[Callable[[], None]] = []
        self._called: dict[nn.Module, None] = {}
        """The modules that were seen being called, in the order of their first calls."""
        compilations.has_compiled_only_modules()
        compilations.before_compiling.add(self.finish)  # The compiler must see the task as it was built.

    def order_of_use(self, parameters: Mapping[str, nn.Parameter]) -> list[str]:
        """The names, in the order in which the next forward pass is expected to need their weights."""
        used = dict.fromkeys(each for module in self._called for each in self._awaited_by[module])
        place = {parameter: at for at, parameter in enumerate(used)}
        return sorted(parameters, key=lambda name: place.get(parameters[name], -1))

    def can_be_late(self, slices: Iterable[torch.Tensor]) -> set[nn.Parameter]:
        """The weights of which no read would go unnoticed. `slices` are the views that the optimizers hold.

        Native code may read the weights of a module that is never called, and so may a compiled function.
        """
        if not compilations.has_compiled_only_modules():
            return set()
        known_aliases = Counter(map(storage_id, slices))
        return {
            parameter
            for module in self._called
            for parameter in self._awaited_by[module]
            if type(parameter) is nn.Parameter
            and is_dense(parameter)
            and count_aliases(parameter) <= known_aliases[storage_id(parameter)]
        }

    def expect(self, deliveries: Mapping[Delivery, Sequence[nn.Parameter]], late: set[nn.Parameter]) -> None:
        """Return as soon as all but the `late` weights are here."""
        for delivery, parameters in deliveries.items():
            if not late.issuperset(parameters):
                delivery.wait()
                continue
            for parameter in parameters:
                self._deliveries.setdefault(parameter, []).append(delivery)
                parameter.__class__ = self._absent

    def begin_forward_pass(self) -> None:
        if compilations.has_compiled_only_modules():
            self._cancel_calls += [
                before_next_call(module, partial(self._enter, module)) for module in self._awaited_by
            ]

    def finish(self) -> None:
        """Wait for all weights."""
        self._stop_watching_calls()
        self._wait_for(list(self._deliveries))

    def close(self) -> None:
        """Leave the task as it was built. The weights that were still arriving hold anything."""
        compilations.before_compiling.discard(self.finish)
        self._stop_watching_calls()
        for parameter in self._deliveries:
            parameter.__class__ = nn.Parameter
        # Only a garbage collection frees a class, and until then this one would keep the task alive.
        self._deliveries, self._awaited_by, self._called = {}, {}, {}

    def _enter(self, module: nn.Module) -> None:
        self._called.setdefault(module)
        # In eval mode, torch's transformer layers leave their fused path if any weight has another class.
        self._wait_for(self._awaited_by[module] if module.training else list(module.parameters()))

    def _wait_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        with self._lock:
            arriving = [each for each in dict.fromkeys(tensors) if each in self._deliveries]
            for delivery in dict.fromkeys(each for weight in arriving for each in self._deliveries[weight]):
                delivery.wait()
            for parameter in arriving:
                parameter.__class__ = nn.Parameter
                del self._deliveries[parameter]
            return bool(arriving)

    def _arrived(self, parameter: torch.Tensor) -> torch.Tensor:
        self._wait_for([parameter])
        return parameter

    def _stop_watching_calls(self) -> None:
        while self._cancel_calls:
            self._cancel_calls.pop()()


def _size_of(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))


def _waiting_modules(module: nn.Module, most: float) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Each with the weights that it waits for when it is called."""
    if not (size := _size_of(module)):
        return
    is_never_called = isinstance(module, nn.ModuleList | nn.ModuleDict)
    # torch's attention reads the weights of its output layer without calling it.
    is_indivisible = is_compiled(module) or isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule)
    if is_indivisible or (size <= most and not is_never_called):
        yield module, list(module.parameters())
        return
    yield module, list(module.parameters(recurse=False))
    for child in module.children():
        yield from _waiting_modules(child, most)
