"""Records a task as it was built, so that it can be reset after training instead of being built again."""

import pickle
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import xxhash
from torch import nn
from torch.overrides import TorchFunctionMode

from raytrainer._core.nested import leaves
from raytrainer._core.tensorfile import bytes_of
from raytrainer._engine.introspection import MODULE_ATTRIBUTES, hooks_on, is_dense, is_scalar

# Their objects hold only compiled code, apart from the function or the module that they wrap.
_COMPILER_PACKAGES = ("torch._compile.", "torch._dynamo.", "torch._inductor.")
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
        self._task, self._modules = task, dict(task.named_modules())
        self._tensors: dict[str, torch.Tensor] = dict([*task.named_parameters(), *task.named_buffers()])
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in task.parameters()]
        owners = [*self._modules.values(), *self._tensors.values()]
        self._known = set(map(id, owners))
        # A module keeps its parameters, buffers, children and hooks in containers, which change in place.
        containers: list[Any] = [
            value
            for module in self._modules.values()
            for name, value in vars(module).items()
            if name in MODULE_ATTRIBUTES and isinstance(value, dict | set)
        ]
        self._contents = [(container, container.copy()) for container in [*map(vars, owners), *containers]]
        self._digests = self._read_digests()

    def reset(self) -> str | None:
        """Put back all but the state dict's values. Returns the reason if that can't be done."""
        for container, contents in self._contents:
            container.clear()
            container.update(contents)
        for name, digest in self._read_digests().items():
            if digest is None:
                return f"pickle can't read {name}, so it may have changed"
            if digest != self._digests.get(name):
                return f"{name} has changed in place"
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad).grad = None
        return None

    def _read_digests(self) -> dict[str, int | None]:
        state_dict = self._task.state_dict(keep_vars=True)
        saved = {
            _storage_of(value): name for name, value in state_dict.items() if isinstance(value, torch.Tensor)
        }
        digest = partial(_digest, known=self._known, saved=saved)
        digests: dict[str, int | None] = {}
        for path, module in self._modules.items():
            digests[f"the class of {path or 'the task'}"] = id(type(module))
            for name, value in vars(module).items():
                if not is_scalar(value):
                    digests[f"the attribute {path}{'.' * bool(path)}{name}"] = digest(value)
        for name, tensor in self._tensors.items():
            digests[f"the tensor {name}"] = digest([tensor.detach(), vars(tensor), hooks_on(tensor)])
        for kind in {kind for module in self._modules.values() for kind in type(module).__mro__}:
            for name, member in vars(kind).items():
                # `functools.cache` keeps a method's results on the class, where they outlast a reset.
                if hasattr(type(method := getattr(member, "fget", member)), "cache_info"):
                    digests[f"the cache of {kind.__name__}.{name}"] = method.cache_info().misses
        return digests


def _digest(value: Any, known: Collection[int], saved: Mapping[int, str]) -> int | None:
    """A hash of all that can be reached from `value`, or None if some of it can't be read."""
    if type(value) in (dict, OrderedDict, set) and not value:  # Every module has a dozen of these.
        return 0
    digest = xxhash.xxh3_128()
    try:
        with warnings.catch_warnings(action="ignore"):
            DigestPickler(types.SimpleNamespace(write=digest.update), known, saved).dump(value)
    except Exception:  # Any object may refuse to be pickled, with any error.
        return None
    return digest.intdigest()


class DigestPickler(pickle.Pickler):
    """Lets pickle walk any object, for a digest. Nothing that it writes is ever loaded.

    It stops at the objects whose ids are `known`, and skips the values in the storages that are `saved`.
    """

    def __init__(self, file: Any, known: Collection[int], saved: Mapping[int, str]) -> None:
        super().__init__(file)
        self._known, self._saved = known, saved

    def reducer_override(self, value: Any) -> Any:
        parts = None if value is object else self.parts_of(value)
        return NotImplemented if parts is None else (object, (), parts)

    def parts_of(self, value: Any) -> list[Any] | None:
        """What to write instead of `value`, or None where pickle's own way serves."""
        if id(value) in self._known or isinstance(value, type | types.ModuleType | types.CodeType):
            return [id(value)]
        if isinstance(value, torch.Tensor):
            return self._parts_of_tensor(value)
        if f"{_package_of(value)}.".startswith(_COMPILER_PACKAGES) and not isinstance(value, nn.Module):
            return [id(value), getattr(value, "__wrapped__", None)]
        if hasattr(type(value), "backend_tokenizer"):  # transformers sets its padding anew for each call.
            return [
                len(value),
                [each for each in vars(value).values() if each is not value.backend_tokenizer],
            ]
        match value:
            case types.MethodType():
                return [value.__func__, value.__self__]
            case types.FunctionType():
                # torch notes its compiler's wrappers in the attributes of its own functions.
                attributes = None if _package_of(value).startswith("torch.") else vars(value)
                return [
                    value.__code__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    value.__closure__,
                    attributes,
                ]
            case partial():  # Its own pickle changes when its `__dict__` is first read.
                return [value.func, value.args, value.keywords, vars(value)]
            case types.CellType():
                return [value.cell_contents]
            case weakref.ref():
                return [value()]
        return None

    def _parts_of_tensor(self, tensor: torch.Tensor) -> list[Any]:
        layout = [str(tensor.layout), str(tensor.dtype), str(tensor.device), tuple(tensor.shape)]
        if not is_dense(tensor):
            entries = tensor.detach().to_sparse_coo().coalesce()
            return [layout, entries.indices(), entries.values()]
        content = self._saved.get(_storage_of(tensor))
        if content is None and not tensor.is_meta:
            content = xxhash.xxh3_128_hexdigest(bytes_of(tensor))
        return [layout, tensor.stride(), tensor.storage_offset(), content]


class WeightUseWatch(TorchFunctionMode):
    """Notices whether the code inside its block reads or changes the values of a task's tensors."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.used = False
        self._storages = {
            _storage_of(each) for each in [*task.parameters(), *task.buffers()] if is_dense(each)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        sets_flag = name == "__set__" and isinstance(args[-1], bool)
        if not (sets_flag or name in _METADATA_FUNCTIONS or name.startswith("is_") or name.endswith("_like")):
            tensors = filter(is_dense, leaves([args, kwargs]))
            self.used = self.used or any(_storage_of(tensor) in self._storages for tensor in tensors)
        return func(*args, **(kwargs or {}))


def _storage_of(tensor: torch.Tensor) -> int:
    """A number that is the same for all views of a tensor. One that has no memory of its own stands for itself."""
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except RuntimeError:
        return id(tensor)


def _package_of(value: Any) -> str:
    """Where an object's code was written. A decorator overwrites a function's `__module__`, but not its globals."""
    is_function = isinstance(value, types.FunctionType)
    return str(value.__globals__.get("__name__") if is_function else type(value).__module__)
