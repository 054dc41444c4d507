"""Records a task as it was built, so that it can be reset after training instead of being built again."""

import pickle
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import xxhash
from torch import nn
from torch.overrides import TorchFunctionMode

from raytrainer._core.nested import leaves
from raytrainer._core.tensorfile import bytes_of
from raytrainer._engine.introspection import MODULE_ATTRIBUTES, hooks_on, is_dense, is_scalar

# Their objects hold only caches: compiled code, and the padding that transformers sets before each use.
_CACHE_PACKAGES = ("torch._dynamo", "torch._inductor", "tokenizers")
# The functions that optimizers call on a parameter without reading or changing its values.
_METADATA_FUNCTIONS = frozenset(
    {"__get__", "__hash__", "__len__", "detach", "dim", "element_size", "ndimension", "nelement", "numel"}
    | {"new_empty", "new_full", "new_ones", "new_zeros", "requires_grad_", "size", "stride"}
)


class TaskBaseline:
    """Everything about a new task that loading its state dict would not bring back. It copies no tensor.

    What was assigned since is put back by reference. What was changed in place can only be noticed, by a digest.
    """

    def __init__(self, task: nn.Module) -> None:
        self._modules = dict(task.named_modules())
        self._tensors: dict[str, torch.Tensor] = {
            **dict(task.named_parameters()),
            **dict(task.named_buffers()),
        }
        self._saved = {_address(value) for value in task.state_dict().values() if is_dense(value)}
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in task.parameters()]
        # A module keeps its parameters, buffers, children and hooks in containers, which change in place.
        containers: list[Any] = [vars(owner) for owner in [*self._modules.values(), *self._tensors.values()]]
        for module in self._modules.values():
            containers += [
                v for k, v in vars(module).items() if k in MODULE_ATTRIBUTES and isinstance(v, dict | set)
            ]
        self._contents = [(container, container.copy()) for container in containers]
        self._known = set(map(id, [*self._modules.values(), *self._tensors.values()]))
        self._digests = dict(self._read_digests())

    def reset(self) -> str | None:
        """Put back all but the state dict's values. Returns the name of something that can't be put back, if any."""
        for container, contents in self._contents:
            container.clear()
            container.update(contents)
        digests = dict(self._read_digests())
        for name in self._digests | digests:
            if digests.get(name) is None or digests[name] != self._digests.get(name):
                return name
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad).grad = None
        return None

    def _read_digests(self) -> Iterator[tuple[str, object]]:
        for path, module in self._modules.items():
            yield f"{path}.__class__".lstrip("."), type(module)
            for name, value in vars(module).items():
                is_empty = isinstance(value, dict | set) and not value
                if not is_scalar(value) and not is_empty:
                    yield f"{path}.{name}".lstrip("."), self._digest(value)
        for name, tensor in self._tensors.items():
            yield f"the tensor {name}", self._digest([self._describe(tensor), vars(tensor), hooks_on(tensor)])

    def _digest(self, value: Any) -> int | None:
        """A hash of all that can be reached from `value`, or None if some of it can't be read."""
        digest = xxhash.xxh3_128()
        pickler = _Pickler(types.SimpleNamespace(write=digest.update), self._known, self._describe)
        try:
            with warnings.catch_warnings(action="ignore"):
                pickler.dump(value)
        except Exception:  # Any object may refuse to be pickled, with any error.
            return None
        return digest.intdigest()

    def _describe(self, tensor: torch.Tensor) -> Any:
        """The values of a tensor count only if loading the state dict won't overwrite them."""
        layout = [str(tensor.dtype), str(tensor.device), tuple(tensor.shape)]
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return [layout, self._describe(tensor.indices()), self._describe(tensor.values())]
        if tensor.is_meta or _address(tensor) in self._saved:
            return [layout, tensor.stride(), _address(tensor)]
        return [layout, tensor.stride(), xxhash.xxh3_128_digest(bytes_of(tensor))]


class _Pickler(pickle.Pickler):
    """Lets pickle walk any object, for a digest. Nothing that it writes is ever loaded."""

    def __init__(self, file: Any, known: Collection[int], describe: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(file)
        self._known, self._describe = known, describe

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        is_code = isinstance(value, type | types.ModuleType | types.CodeType)
        if id(value) in self._known or is_code or _package_of(value).startswith(_CACHE_PACKAGES):
            return object, (), id(value)
        if isinstance(value, torch.Tensor):
            return object, (), self._describe(value)
        if isinstance(value, types.MethodType):
            return object, (), [value.__func__, value.__self__]
        if isinstance(value, types.FunctionType):
            return object, (), [value.__code__, value.__defaults__, value.__closure__, vars(value)]
        if isinstance(value, types.CellType):
            return object, (), [value.cell_contents]
        return NotImplemented


class WeightUseWatch(TorchFunctionMode):
    """Notices whether the code inside its block reads or changes the values of a task's tensors."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.used = False
        self._addresses = {_address(each) for each in [*task.parameters(), *task.buffers()] if is_dense(each)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        sets_flag = name == "__set__" and isinstance(args[-1], bool)
        if not (sets_flag or name in _METADATA_FUNCTIONS or name.startswith("is_") or name.endswith("_like")):
            tensors = filter(is_dense, leaves([args, kwargs]))
            self.used = self.used or any(_address(tensor) in self._addresses for tensor in tensors)
        return func(*args, **(kwargs or {}))


def _address(tensor: torch.Tensor) -> int:
    """Where a tensor's storage begins, which is the same for all its views."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def _package_of(value: Any) -> str:
    """Where an object's code was written. A decorator overwrites a function's `__module__`, but not its globals."""
    is_function = isinstance(value, types.FunctionType)
    return str(value.__globals__.get("__name__") if is_function else type(value).__module__)
