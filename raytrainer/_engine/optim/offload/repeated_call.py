"""Makes one call of an optimizer for each piece count as a single call, or raises where that can't be done."""

import inspect
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from raytrainer._core.errors import TaskError
from raytrainer._core.nested import leaves
from raytrainer._core.tensorfile import bytes_of
from raytrainer._engine.introspection import is_dense, is_scalar, version_of
from raytrainer._engine.optim.offload.host_state import optimizers_in, state_tables

_ABSENT = object()
_NOT_SHARED = ("state", "param_groups", "params", "param_names")
_NOT_LOOKED_INTO = (nn.Parameter, nn.Module, Optimizer, LRScheduler, logging.Logger, partial, type)
_MAX_DEPTH = 4
_MAX_COPIED_ELEMENTS = 1024


class RepeatedCall:
    """Gives each piece the groups, attributes and shared state that the first one met, and applies changes once."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._kind, members = type(optimizer).__name__, optimizers_in(optimizer)
        tables = [
            *map(vars, members),
            *(group for each in members for group in each.param_groups),
            *state_tables(optimizer),
        ]
        self._tables = list({id(table): table for table in tables}.values())
        self._before = {place: _Entry(self._tables[place[0]], place[1]) for place in self._places()}
        self._after: dict[tuple[int, Any], _Entry] = {}

    @contextmanager
    def once(self) -> Iterator[None]:
        """Note what the call inside changes, and undo it."""
        yield
        changed = []
        for place in dict.fromkeys([*self._before, *self._places()]):
            table, key = self._tables[place[0]], place[1]
            before = self._before.get(place) or _Entry({}, key)
            if before.is_in(table):
                continue
            after = _Entry(table, key)
            # A piece that changes nothing agrees with any other, as it may hold no tensor of that group.
            if self._after.setdefault(place, after).signature != after.signature:
                raise self._error(f"its {key!r} depends on which tensors it updates")
            changed.append((table, before))
        for table, before in changed:
            before.put_into(table)
            if not before.is_in(table):
                raise self._error(f"its {before.key!r} changes with each call, in a way that can't be undone")

    def finish(self) -> None:
        for (index, _), after in self._after.items():
            after.put_into(self._tables[index])

    def _places(self) -> list[tuple[int, Any]]:
        return [
            (index, key)
            for index, table in enumerate(self._tables)
            for key in table
            if not isinstance(key, torch.Tensor) and key not in _NOT_SHARED
        ]

    def _error(self, problem: str) -> TaskError:
        return TaskError(
            f"offload_optimizer calls {self._kind} once for each piece of its state, but {problem}. Keep what "
            "belongs to a tensor in `state[parameter]`, and counts in plain numbers. Or turn offload_optimizer off."
        )


@contextmanager
def leaving_unchanged(
    optimizer: Optimizer, tensors: Sequence[torch.Tensor], piece: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Raise if the call inside changes a tensor outside the piece, or that tensor's state."""
    # Slices of one parameter count their writes together.
    inside = {id(tensor.untyped_storage()) for tensor in piece}
    others = [tensor for tensor in tensors if id(tensor.untyped_storage()) not in inside]

    def read() -> dict[Any, Any]:
        marks: dict[Any, Any] = {id(tensor): version_of(tensor) for tensor in others}
        for index, table in enumerate(state_tables(optimizer)):
            for tensor in others:
                for name, value in table.get(tensor, {}).items():
                    marks[index, id(tensor), name] = [
                        (id(leaf), version_of(leaf)) if isinstance(leaf, torch.Tensor) else _signature(leaf)
                        for leaf in leaves(value)
                    ]
        return marks

    before = read()
    yield
    after = read()
    if any(after.get(key) != mark for key, mark in before.items()):
        raise TaskError(
            f"{type(optimizer).__name__} declares shard_by, but changes tensors that have no gradient, or their "
            "state. With offload_optimizer it would do that several times in a step. Make it skip the parameters "
            "whose .grad is None, or turn offload_optimizer off."
        )


class _Entry:
    """The value under one key, with the present contents of the containers and small arrays in it."""

    def __init__(self, table: MutableMapping[Any, Any], key: Any) -> None:
        self.key, self._value = key, table.get(key, _ABSENT)
        self.signature = _signature(self._value)
        self._refills = list(_refills(self._value))

    def is_in(self, table: MutableMapping[Any, Any]) -> bool:
        return _signature(table.get(self.key, _ABSENT)) == self.signature

    def put_into(self, table: MutableMapping[Any, Any]) -> None:
        for refill in self._refills:
            refill()
        if self._value is _ABSENT:
            table.pop(self.key, None)
        else:
            table[self.key] = self._value


def _refills(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Callable[[], Any]]:
    """Functions that bring back the present contents in place, since other objects may refer to them."""
    if not depth or isinstance(value, _NOT_LOOKED_INTO):
        return
    if _is_small_tensor(value):
        yield partial(value.detach().copy_, value.detach().clone())
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        yield partial(np.copyto, value, value.copy())
    elif isinstance(value, dict | set | list | deque):
        yield value.clear
        yield partial(value.update if isinstance(value, dict | set) else value.extend, value.copy())
    if isinstance(value, dict | list | deque | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _refills(item, depth - 1)


def _signature(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Something that compares equal for values with equal contents."""
    if is_scalar(value):
        return repr(value)  # As text, NaN equals itself.
    if (
        not depth
        or isinstance(value, _NOT_LOOKED_INTO)
        or inspect.isroutine(value)
        or inspect.ismodule(value)
    ):
        return id(value)
    match value:
        case torch.Tensor():
            return bytes(bytes_of(value)) if _is_small_tensor(value) else (id(value), version_of(value))
        case np.ndarray():
            return value.tobytes()
        case torch.Generator():
            return bytes(bytes_of(value.get_state()))
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return _signature(value.bit_generator.state)
        case np.random.RandomState():
            return _signature(value.get_state())
        case dict():
            return [(_signature(key, 1), _signature(item, depth - 1)) for key, item in value.items()]
        case list() | tuple() | deque() | set():
            return [_signature(item, depth - 1) for item in value]
    return _signature(vars(value), depth) if hasattr(value, "__dict__") else repr(value)


def _is_small_tensor(value: Any) -> bool:
    return is_dense(value) and value.numel() <= _MAX_COPIED_ELEMENTS
