"""Decides when a worker holds which units."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._core.errors import TaskError
from raytrainer._engine.introspection import storage_id
from raytrainer._engine.names import around_calls, never_compiled
from raytrainer._engine.strategies.absent import absent_parameter_class
from raytrainer._engine.strategies.base import Gradients
from raytrainer._engine.strategies.fully_sharded.coordinator import Coordinator, Gather
from raytrainer._engine.strategies.fully_sharded.flat_buffers import FlatBuffers
from raytrainer._engine.strategies.fully_sharded.saved_tensors import saving_references
from raytrainer._engine.strategies.fully_sharded.weight import ShardedWeight
from raytrainer._engine.strategies.fully_sharded.write_check import WriteCheck

_Visit = tuple[int, ...]
"""The units that are needed at one moment, by number."""
_ROOT: _Visit = (0,)


class Gatherer:
    """A unit is gathered when its module is called, when backward needs it, or when any code uses one of its weights.

    It is released when another unit is needed, unless its module is still running. The root unit stays. The unit
    that came next last time is gathered ahead. Releasing only drops a reference, so no view is left dangling.
    """

    def __init__(
        self,
        units: Sequence[Sequence[ShardedWeight]],
        modules: Sequence[Sequence[nn.Module]],
        group: Group,
        buffers: FlatBuffers,
        *,
        bitwise: bool,
    ) -> None:
        self._units, self._group, self._buffers, self._bitwise = units, group, buffers, bitwise
        self._unit_of = {weight: number for number, unit in enumerate(units) for weight in unit}
        self._by_id = {id(weight.parameter): weight for weight in self._unit_of}
        self._by_storage: dict[int, ShardedWeight] = {}
        self._absent = absent_parameter_class(self._fetch, lambda tensor: self._by_id[id(tensor)].layout)
        self._lock = threading.RLock()  # Autograd runs each device's work on a thread of its own.
        self._coordinator: Coordinator | None = None
        self._write_check = WriteCheck(group)
        self._present: set[int] = set()
        self._arriving: dict[int, Gather] = {}
        self._running: list[int] = []
        self._traces: dict[Hashable, dict[tuple[_Visit, ...], _Visit]] = {}
        self._next_after: dict[tuple[_Visit, ...], _Visit] = {}
        self._last_two: tuple[_Visit, ...] = ()
        self._holds_everything = False
        self._unhook = [self._hook(module, number) for number, each in enumerate(modules) for module in each]
        self._make_absent(range(len(units)))

    def close(self) -> None:
        """Leave the task as it was built. Its sharded weights have no values then."""
        for unhook in reversed(self._unhook):
            unhook()
        self._arriving.clear()
        for weight in self._unit_of:
            weight.close()
        self._buffers.clear()

    # Forward and backward passes

    @contextmanager
    def passes(self, purpose: Hashable) -> Iterator[Gradients]:
        """All workers enter together, and each runs any passes. The dict gets the summed gradients at the end.

        Passes of the same `purpose` are expected to visit the units in the same order.
        """
        gradients: Gradients = {}
        with self._without_everything():
            self._coordinator = coordinator = Coordinator(self._group, self._units, bitwise=self._bitwise)
            self._next_after, self._last_two = self._traces.setdefault(purpose, {}), ()
            self._running = list(_ROOT)
            try:
                # A view that the task has kept must show the new values before its unit runs.
                viewed = {number for weight, number in self._unit_of.items() if weight.has_views}
                self._visit(tuple(sorted(viewed.union(_ROOT))))
                with saving_references(self._by_storage.get, self._values_of):
                    yield gradients
                self._release_all_but(())
                gradients |= coordinator.finish()
            finally:
                self._coordinator = None
                self._buffers.clear()  # The next pass needs the room of the gradients for its activations.
            self._write_check.end_series()

    @contextmanager
    def backward_pass(self, micro_batch: int) -> Iterator[None]:
        assert self._coordinator, "no passes are under way"
        self._coordinator.micro_batch = micro_batch
        yield
        self._coordinator.request(())
        # Otherwise the step's last pass would gather ahead for one that never comes.
        self._last_two = (_ROOT,)

    def hand_in(self, weight: ShardedWeight, gradient: torch.Tensor) -> None:
        assert self._coordinator, "no passes are under way"
        with self._lock:
            self._write_check.got_gradient(weight)
            self._coordinator.hand_in(weight, gradient)

    # Holding all units at once

    @contextmanager
    def everything(self) -> Iterator[None]:
        """Outside `passes`, all workers enter together, and what they write to the weights is kept."""
        if self._coordinator:
            self._enter(numbers := tuple(range(len(self._units))))
            yield
            del self._running[-len(numbers) :]
        elif self._holds_everything:
            yield
        else:
            self._gather_everything()
            try:
                yield
            finally:
                self._release_everything()

    @contextmanager
    def _without_everything(self) -> Iterator[None]:
        """`step.minimize` may be called inside `step.full_parameters`."""
        held = self._holds_everything
        self._release_everything()
        yield
        if held:
            self._gather_everything()

    def refresh(self) -> None:
        """Call this once the shards have been updated."""
        if self._holds_everything:
            self._gather_everything()

    def _gather_everything(self) -> None:
        coordinator = Coordinator(self._group, self._units, bitwise=self._bitwise)
        for number, gather in coordinator.request(range(len(self._units))).items():
            self._make_present(number, gather)
        self._holds_everything = True

    def _release_everything(self) -> None:
        if self._holds_everything:
            self._holds_everything = False
            for weight in self._unit_of:
                weight.keep_changes()
            self._make_absent(range(len(self._units)))
            self._buffers.clear()

    # What asks for a unit

    def _hook(self, module: nn.Module, number: int) -> Callable[[], None]:
        @never_compiled
        def enter(is_compiling: bool) -> None:
            if self._coordinator:
                self._enter((number,))
                if is_compiling and self._bitwise:
                    raise TaskError(
                        f"Compiled code calls the module that holds {self._units[number][0].name}. Sharding splits "
                        "that code, which may change bits. Compile each block by itself, or leave bitwise off."
                    )

        @never_compiled
        def leave() -> None:
            if self._coordinator and number in self._running:
                self._running.remove(number)

        return around_calls(module, lambda: enter(torch.compiler.is_compiling()), leave)

    def _enter(self, numbers: _Visit) -> None:
        self._running += numbers
        self._visit(numbers)

    def _fetch(self, parameters: list[torch.Tensor]) -> bool:
        weights = [self._by_id[id(each)] for each in parameters if id(each) in self._by_id]
        if weights and not self._coordinator:
            name = next(weight.name for weight in weights if type(weight.parameter) is self._absent)
            raise TaskError(
                f"{name} is sharded, so its values aren't on this worker. Use it in a loss function or in "
                "validation_step, or in run_step inside `with step.full_parameters():`."
            )
        if weights:
            self._visit(tuple(sorted({self._unit_of[weight] for weight in weights})))
        return bool(weights)

    def _values_of(self, weight: ShardedWeight) -> torch.Tensor:
        with self._lock:
            if type(weight.parameter) is self._absent:
                self._fetch([weight.parameter])
            elif self._coordinator and (number := self._unit_of[weight]) not in self._running:
                self._visit((number,))
            return weight.parameter.detach()

    # Gathering and releasing

    def _visit(self, needed: _Visit) -> None:
        assert self._coordinator, "no passes are under way"
        # A tensor that is made in inference mode could not serve a later training pass.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._last_two[-1:] == (needed,) and self._present.issuperset(needed):
                return
            self._next_after[self._last_two] = needed
            self._last_two = (*self._last_two[-1:], needed)
            wanted = dict.fromkeys([*needed, *self._next_after.get(self._last_two, ())])
            self._release_all_but([*wanted, *self._running])
            lacking = [each for each in wanted if each not in self._present and each not in self._arriving]
            self._arriving |= self._coordinator.request(lacking)
            for number in needed:
                if gather := self._arriving.pop(number, None):
                    self._make_present(number, gather)
                    self._write_check.gathered(self._units[number])

    def _release_all_but(self, kept: Sequence[int]) -> None:
        for number in self._arriving.keys() - kept:
            self._group.wait(self._arriving.pop(number).works)
        for number in (released := self._present.difference(kept)):
            self._write_check.releasing(self._units[number])
        self._make_absent(list(released))

    def _make_present(self, number: int, gather: Gather) -> None:
        self._group.wait(gather.works)
        for weight, whole in zip(self._units[number], gather.wholes, strict=True):
            weight.make_present(whole)
            self._by_storage[storage_id(whole)] = weight
        self._present.add(number)

    def _make_absent(self, numbers: Sequence[int]) -> None:
        self._present.difference_update(numbers)
        for storage, weight in list(self._by_storage.items()):
            if self._unit_of[weight] in numbers:
                del self._by_storage[storage]
        for number in numbers:
            for weight in self._units[number]:
                weight.make_absent(self._absent)
