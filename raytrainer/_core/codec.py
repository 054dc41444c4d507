"""State as JSON plus tensors, with its types kept and nothing pickled.

Plain JSON would turn MultiStepLR's integer keys into strings, and its rate would never drop.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch

from raytrainer._core.errors import TaskError, parsing
from raytrainer._core.tensorfile import LENGTH_BYTES, can_pack, header_of, pack

T = TypeVar("T")
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
_MAX_LEVELS = 100


def encode(value: Any, tensors: dict[str, torch.Tensor], where: str, depth: int = 0) -> Any:
    """Return `value` as strict JSON, and add its tensors to `tensors`, uncopied.

    Every JSON object in the result has one key, which names the type.
    """
    if depth > _MAX_LEVELS:
        raise TaskError(
            f"Can't save {where[:100]}...: it contains itself, or is nested over {_MAX_LEVELS} deep."
        )

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors, f"{where}/{index}", depth + 1) for index, item in enumerate(items)]

    def pairs(mapping: Any) -> list[Any]:
        return [
            [encode(k, tensors, where, depth + 1), encode(v, tensors, f"{where}/{k}", depth + 1)]
            for k, v in mapping.items()
        ]

    match value:
        case np.generic() | np.ndarray() if value.dtype.kind in "biufc":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            raw = base64.b64encode(value.tobytes()).decode()
            return {"numpy": [value.dtype.str, shape, raw]}
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case torch.Tensor() if value.is_sparse:
            value = value.coalesce()
            return {"sparse": each([value.indices(), value.values(), list(value.shape)])}
        case torch.Tensor() if value.is_complex() and value.layout == torch.strided:
            return {"complex": encode(torch.view_as_real(value.resolve_conj()), tensors, where)}
        case torch.Tensor() if not can_pack(value):
            raise TaskError(
                f"Can't save {where}: it is a tensor of {value.dtype} with {value.layout} on {value.device.type}. "
                "Keep state in ordinary tensors, or in sparse ones from to_sparse()."
            )
        case torch.Tensor():
            return add_tensor(value.detach(), tensors, where)
        case list():
            return each(value)
        case deque():
            return {"deque": [each(value), value.maxlen]}
        case tuple() | set() | frozenset():
            return {_tag(value, _SEQUENCES): each(value)}
        case defaultdict() if (factory := value.default_factory) and factory in _FACTORIES.values():
            return {"defaultdict": [factory.__name__, pairs(value)]}
        case dict():
            return {_tag(value, _MAPPINGS): pairs(value)}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
        case PurePath():
            return {"path": str(value)}
    raise TaskError(
        f"Can't save {where}: it is a {type(value).__qualname__}, and checkpoints hold no pickled objects. "
        "Keep state in tensors, numbers, text, lists and dicts."
    )


def add_tensor(tensor: T, tensors: dict[str, T], where: str) -> dict[str, str]:
    """Add `tensor` under a free name, and return the JSON that refers to it."""
    where = where.encode(errors="replace").decode()  # safetensors refuses a lone surrogate.
    while where in tensors:
        where += "'"
    tensors[where] = tensor
    return {"tensor": where}


def decode(node: Any, read_tensor: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, read_tensor) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    body = decode(body, read_tensor)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](body)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(body))
    return read_tensor(body) if tag == "tensor" else _DECODERS[tag](body)


def dumps(value: Any, where: str) -> bytes:
    """A safetensors file, with the rest of the value as JSON in its metadata."""
    tensors: dict[str, torch.Tensor] = {}
    tree = json.dumps(encode(value, tensors, where))
    return bytes(pack(tensors, {"value": tree}))


def loads(content: bytes) -> Any:
    with parsing("saved state"):
        header = json.loads(header_of(content)[LENGTH_BYTES:])
        return decode(
            json.loads(header["__metadata__"]["value"]), safetensors.torch.load(content).__getitem__
        )


def _tag(value: Any, kinds: dict[str, Any]) -> str:
    return next(tag for tag, kind in kinds.items() if isinstance(value, kind))


def _decode_numpy(body: list[Any]) -> Any:
    dtype, shape, raw = body
    array = np.frombuffer(base64.b64decode(raw), dtype).copy()
    return array[0] if shape is None else array.reshape(shape)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bytes": base64.b64decode,
    "complex": torch.view_as_complex,
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
    "deque": lambda body: deque(*body),
    "device": torch.device,
    "dtype": _DTYPES.__getitem__,
    "float": float,
    "numpy": _decode_numpy,
    "path": Path,
    "sparse": lambda body: torch.sparse_coo_tensor(*body, check_invariants=True).coalesce(),
}
