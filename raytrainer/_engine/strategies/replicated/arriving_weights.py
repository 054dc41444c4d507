"""Lets a forward pass begin while the updated weights are still arriving from their owners.

Code waits for a weight when it gets it from its module, as in `self.weight` or `self.parameters()`. A reference
from before waits too, since a late weight has another class. Its values are NaN meanwhile, so that native code
that gets past both can't give a plausible result.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from raytrainer._comm.publishing import Delivery
from raytrainer._engine.compilations import compilations
from raytrainer._engine.introspection import (
    count_aliases,
    is_dense,
    parameters_in_plain_attributes,
    storage_id,
    watch_parameter_reads,
)
from raytrainer._engine.names import before_next_call, is_compiled
from raytrainer._engine.strategies.absent import absent_parameter_class, placeholder_like


class ArrivingWeights:
    def __init__(self, task: nn.Module) -> None:
        modules = [each for each in task.modules() if not isinstance(each, torch.jit.ScriptModule)]
        self._holders = [each for each in modules if list(each.parameters(recurse=False))]
        self._parameters: set[torch.Tensor] = set(task.parameters())
        self._compiled = list(filter(is_compiled, modules))
        self._kept_elsewhere = parameters_in_plain_attributes(task)
        self._absent = absent_parameter_class(self._wait_for, self._arrived)
        self._late: dict[torch.Tensor, torch.Tensor] = {}
        """The own memory of each weight that nothing has waited for yet."""
        self._deliveries: dict[torch.Tensor, list[Delivery]] = {}
        """The messages that fill it. They are kept after the first wait, since each GPU stream must wait."""
        self._placeholders: dict[tuple[torch.dtype, torch.device, torch.Size], torch.Tensor] = {}
        self._used: dict[torch.Tensor, None] = {}
        """The weights that forward passes have got from their modules, in the order of their first use."""
        self._in_forward_pass = False
        self._unwatch: dict[nn.Module, Callable[[], None]] = {}
        self._cancel_calls: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        # The compiler must see the task as it was built.
        compilations.watch(self._compiled, before_compiling=self.finish)

    def order_of_use(self, parameters: Mapping[str, nn.Parameter]) -> list[str]:
        """The names, in the order in which the next forward pass is expected to need their weights."""
        place = {parameter: at for at, parameter in enumerate(self._used)}
        return sorted(parameters, key=lambda name: place.get(parameters[name], -1))

    def can_be_late(self, slices: Iterable[torch.Tensor]) -> set[torch.Tensor]:
        """The weights that the task reaches only through their modules. `slices` are the optimizers' views."""
        if compilations.has_compiled_function:
            return set()
        known_aliases = Counter(map(storage_id, slices))
        return {
            parameter
            for parameter in self._used.keys() - self._kept_elsewhere
            if type(parameter) is nn.Parameter
            and is_dense(parameter)
            and count_aliases(parameter) <= known_aliases[storage_id(parameter)]
        }

    def expect(self, deliveries: Mapping[Delivery, Sequence[nn.Parameter]], late: set[torch.Tensor]) -> None:
        """Return as soon as all but the `late` weights are here."""
        for delivery, parameters in deliveries.items():
            if not late.issuperset(parameters):
                delivery.wait()
                continue
            for parameter in parameters:
                if parameter not in self._late:
                    self._make_absent(parameter)
                self._deliveries.setdefault(parameter, []).append(delivery)
        self._watch()

    def begin_forward_pass(self) -> None:
        self._in_forward_pass = True
        self._watch()

    def finish(self) -> None:
        """Wait for all weights."""
        self._stop_watching()
        self._wait_for(list(self._deliveries))
        self._deliveries.clear()

    def close(self) -> None:
        """Leave the task as it was built. The weights that were still arriving hold anything."""
        compilations.unwatch(self.finish)
        self._stop_watching()
        for parameter in list(self._late):
            self._make_present(parameter)
        # Only a garbage collection frees a class, and until then this one would keep the task alive.
        for held in (
            self._holders,
            self._parameters,
            self._compiled,
            self._kept_elsewhere,
            self._used,
            self._deliveries,
        ):
            held.clear()

    def _watch(self) -> None:
        if not self._unwatch and not compilations.has_compiled_function:
            self._unwatch = {each: watch_parameter_reads(each, self._on_read) for each in self._holders}
            self._cancel_calls = [
                before_next_call(each, partial(self._on_call, each)) for each in self._compiled
            ]

    def _stop_watching(self) -> None:
        for undo in [*self._unwatch.values(), *self._cancel_calls]:
            undo()
        self._unwatch, self._cancel_calls, self._in_forward_pass = {}, [], False

    def _on_read(self, parameter: torch.Tensor) -> None:
        # `functional_call` puts other tensors in the parameters' places for a while.
        if self._in_forward_pass and parameter in self._parameters:
            self._used.setdefault(parameter)
        if parameter in self._deliveries:
            self._wait_for([parameter])

    def _on_call(self, compiled: nn.Module) -> None:
        """Compiled code reads past Python, and would be compiled anew if it noticed the watch."""
        for parameter in compiled.parameters():
            self._on_read(parameter)
        for module in self._unwatch.keys() & compiled.modules():
            self._unwatch[module]()

    def _wait_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        with self._lock:
            for delivery in dict.fromkeys(each for one in tensors for each in self._deliveries.get(one, ())):
                delivery.wait()
            late = [each for each in dict.fromkeys(tensors) if each in self._late]
            for parameter in late:
                self._make_present(parameter)
            return bool(late)

    def _arrived(self, parameter: torch.Tensor) -> torch.Tensor:
        self._wait_for([parameter])
        return parameter

    def _make_absent(self, parameter: nn.Parameter) -> None:
        if (kind := (parameter.dtype, parameter.device, parameter.shape)) not in self._placeholders:
            self._placeholders[kind] = placeholder_like(parameter, parameter.device)
        self._late[parameter] = parameter.data
        parameter.data, parameter.__class__ = self._placeholders[kind], self._absent

    def _make_present(self, parameter: torch.Tensor) -> None:
        parameter.__class__ = nn.Parameter
        parameter.data = self._late.pop(parameter)
