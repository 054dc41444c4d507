"""What `collate` reads besides its rows, as digests that the worker and its helper can compare.

The helper has the task as it was at the fork. Its batches are right as long as all that they were made from is
still the same in the worker.
"""

import inspect
import mmap
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import nn

from raytrainer._engine.baseline import DigestPickler
from raytrainer._engine.introspection import is_dense, is_scalar, registered_member
from raytrainer._worker.collating.errors import UnsuitableError
from raytrainer._worker.collating.memory import extent_of

Attribute = tuple[int, str]
"""A module's number in the task, and the name of one of its attributes."""

# An attribute is read whole for its digest, in every step.
_MAX_BYTES = 1 << 26
# They are seeded before each call, so their state is no input.
_SEEDED = (torch.default_generator, *(vars(each)["random"].__self__ for each in (random, np.random)))


class Inputs:
    """A digest covers an attribute's value, and the globals and class attributes that the user's code in it names.

    It stops at the task's modules, since `watch` reports each read of their attributes.
    """

    def __init__(self, task: nn.Module) -> None:
        self.classes: dict[int, type] = {}
        """Those that the digests have met, by id."""
        self.immutables: dict[int, Any] = {}
        """The tables that the digests know only by id. Holding them keeps their ids from being reused."""
        self.extents: set[range] = set()
        """The addresses of the tensors and arrays that the digests have met."""
        self._paths, self._modules = zip(*task.named_modules(), strict=True)
        self._numbers = {id(module): number for number, module in enumerate(self._modules)}
        self._own_package = type(task).__module__.partition(".")[0]
        kinds = dict.fromkeys(kind for module in self._modules for kind in type(module).__mro__)
        self.module_classes = list(filter(self.is_users, kinds))
        self.known = {*self._numbers, *map(id, kinds), *map(id, _SEEDED)}

    def watch(self, on_read: Callable[[Attribute], None]) -> None:
        """Report every read of a module's attribute from now on. It can't be undone, so it is for the helper."""
        numbers, fallback = self._numbers, nn.Module.__getattr__.__code__

        def read(module: nn.Module, name: str) -> Any:
            # `Module.__getattr__` goes through `__dict__` to the one member that was asked for.
            if id(module) in numbers and not (name == "__dict__" and sys._getframe(1).f_code is fallback):
                on_read((numbers[id(module)], name))
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = read  # type: ignore[assignment]

    def digest(self, attribute: Attribute) -> int:
        module, name = self._modules[attribute[0]], attribute[1]
        if name in ("__dict__", "__class__"):
            value = object.__getattribute__(module, name)
        else:
            value = inspect.getattr_static(module, name, NotImplemented), registered_member(module, name)
        sink = _Hash(_MAX_BYTES)
        try:
            _InputPickler(sink, self).dump([value, torch.get_num_threads(), torch.get_default_dtype()])
        except Exception as error:  # Any object may refuse to be pickled, with any error.
            raise UnsuitableError(
                f"it uses {self.name_of(attribute)}, which can't be watched ({error})"
            ) from None
        return sink.hash.intdigest()

    def first_changed(self, digests: Iterable[tuple[Attribute, int]]) -> str | None:
        return next((self.name_of(each) for each, digest in digests if self.digest(each) != digest), None)

    def name_of(self, attribute: Attribute) -> str:
        return ".".join(filter(None, ["self", self._paths[attribute[0]], attribute[1]]))

    def is_users(self, code: types.FunctionType | types.ModuleType | type) -> bool:
        """Whether this is defined in the task's own package, or anywhere else outside the installed libraries."""
        if isinstance(code, types.FunctionType):
            name = code.__globals__.get("__name__")
        else:
            name = code.__module__ if isinstance(code, type) else code.__name__
        package = str(name).partition(".")[0]
        return package != "raytrainer" and (package == self._own_package or not _is_library(package))


def digest_of_batches(batches: Any) -> int:
    """It covers values, types, shapes and strides, but not which objects are the same object."""
    sink = _Hash(sys.maxsize)
    pickler = DigestPickler(sink, (), {})
    pickler.fast = True
    try:
        pickler.dump(batches)
    except Exception as error:
        raise UnsuitableError(f"its batch can't be pickled ({error})") from None
    return sink.hash.intdigest()


class _Hash:
    def __init__(self, limit: int) -> None:
        self.hash, self._left = xxhash.xxh3_128(), limit

    def count(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"it holds over {_MAX_BYTES >> 20} MiB")

    def write(self, content: bytes) -> None:
        self.count(len(content))
        self.hash.update(content)


class _InputPickler(DigestPickler):
    def __init__(self, sink: _Hash, inputs: Inputs) -> None:
        super().__init__(sink, inputs.known, {})
        self._sink, self._inputs = sink, inputs

    def parts_of(self, value: Any) -> list[Any] | None:
        inputs = self._inputs
        if isinstance(value, type):
            inputs.classes[id(value)] = value
        if id(value) in inputs.known:
            return [id(value)]
        if _is_immutable(value):
            inputs.immutables[id(value)] = value
            return [id(value)]
        match value:
            case torch.Tensor():
                return self._parts_of_input_tensor(value)
            case np.ndarray():
                return self._parts_of_array(value)
            case type():
                return [id(value), *(_members(kind) for kind in value.__mro__ if inputs.is_users(kind))]
            case types.FunctionType() if inputs.is_users(value):
                return [super().parts_of(value), *self._named_by(value)]
            case types.ModuleType() if inputs.is_users(value):  # It may serve as a configuration.
                return [id(value), {name: each for name, each in vars(value).items() if is_scalar(each)}]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case staticmethod() | classmethod():
                return [value.__func__]
            case _ if hasattr(type(value), "cache_info"):  # `functools.cache` made it.
                return [value.__wrapped__, value.cache_info().misses]
        return super().parts_of(value)

    def _parts_of_input_tensor(self, tensor: torch.Tensor) -> list[Any] | None:
        if isinstance(tensor, nn.Parameter):
            raise ValueError("it holds a weight")
        if not tensor.is_cpu:
            raise ValueError("it holds a tensor on the device")
        if is_dense(tensor):
            self._sink.count(tensor.nbytes)
            self._inputs.extents.add(extent_of(tensor))
        return super().parts_of(tensor)

    def _parts_of_array(self, array: np.ndarray) -> list[Any] | None:
        self._inputs.extents.add(extent_of(array))
        self._sink.count(array.nbytes)
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return None
        return [array.dtype, array.shape, xxhash.xxh3_128_digest(array.ravel().view(np.uint8).data)]

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        """What its names stand for in its globals, in the modules that it refers to, and in the task's classes."""
        names = sorted(set(_names_in(function.__code__)))
        imported = [sys.modules[name] for name in names if name in sys.modules]
        closed_over = [cell.cell_contents for cell in function.__closure__ or ()]
        scopes: list[Any] = [function.__globals__, *map(vars, self._inputs.module_classes)]
        seen = set[int]()

        def follow(values: Iterable[Any]) -> None:
            for value in values:
                if (
                    isinstance(value, types.ModuleType)
                    and id(value) not in seen
                    and self._inputs.is_users(value)
                ):
                    seen.add(id(value))
                    scopes.append(vars(value))

        follow([*imported, *closed_over])
        for scope in scopes:  # It grows meanwhile.
            yield (found := {name: scope[name] for name in names if name in scope and not _is_special(name)})
            follow(found.values())


def _is_immutable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value.base, mmap.mmap) and not value.flags.writeable
    return isinstance(value, pa.Table | pa.RecordBatch | pa.ChunkedArray | pa.Array)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _members(kind: type) -> dict[str, Any]:
    return {
        name: each for name, each in vars(kind).items() if inspect.isfunction(each) or not _is_special(name)
    }


def _is_special(name: str) -> bool:
    """Whether Python keeps its own records under this name."""
    return name.startswith(("__", "_abc_")) and name.endswith(("__", "_impl"))


@cache
def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return package != "__main__" and (package in sys.stdlib_module_names or is_installed)
