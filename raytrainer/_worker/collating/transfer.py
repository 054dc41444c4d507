"""Carries rows and batches between a worker and its helper.

Tensors arrive with their strides, and those that shared memory still do. torch's own pickling would split them.
"""

import io
import pickle
import socket
import struct
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from raytrainer._core.tensorfile import bytes_of
from raytrainer._engine.introspection import is_dense
from raytrainer._worker.collating.errors import UnsuitableError
from raytrainer._worker.collating.memory import extent_of, overlap

_COUNT = struct.Struct("q")


def send(connection: socket.socket, parts: Sequence[bytes | memoryview]) -> None:
    # MSG_NOSIGNAL keeps a dead peer from killing a program that has restored SIGPIPE's default.
    connection.sendall(b"".join(map(_COUNT.pack, [len(parts), *map(len, parts)])), socket.MSG_NOSIGNAL)
    for part in filter(len, parts):
        connection.sendall(part, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> list[torch.Tensor]:
    """Each part as a tensor of bytes, which is aligned as any new tensor is."""

    def read(size: int) -> torch.Tensor:
        left = bytes_of(part := torch.empty(size, dtype=torch.uint8, device="cpu"))
        while left:
            if not (count := connection.recv_into(left, 0, socket.MSG_WAITALL)):
                raise EOFError
            left = left[count:]
        return part

    (count,) = _COUNT.unpack(bytes_of(read(_COUNT.size)))
    return [read(size) for (size,) in _COUNT.iter_unpack(bytes_of(read(count * _COUNT.size)))]


def encode(value: Any, classes: Mapping[int, type], inputs: Collection[range]) -> list[bytes | memoryview]:
    """A pickle, and the storages that it refers to. `classes` go by id, since pickle may not find them by name."""
    pickler = _Pickler(file := io.BytesIO(), classes)
    try:
        pickler.dump(value)
    except Exception as error:  # Any object may refuse to be pickled, with any error.
        raise UnsuitableError(f"its batch can't be pickled ({error})") from None
    extents = sorted(pickler.numbers, key=lambda extent: extent.start)
    if any(overlap(*pair) for pair in pairwise(extents)):
        raise UnsuitableError("its tensors are overlapping views of a NumPy array")
    if any(overlap(extent, other) for extent in extents for other in inputs):
        raise UnsuitableError("its batch shares memory with the task")
    return [file.getbuffer(), *pickler.storages]


def decode(parts: Sequence[torch.Tensor], classes: Mapping[int, type]) -> Any:
    try:
        return _Unpickler(parts, classes).load()
    except Exception as error:
        raise UnsuitableError(f"its batch can't be unpickled ({error})") from None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, classes: Mapping[int, type]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.numbers: dict[range, int] = {}
        self.storages: list[memoryview] = []
        self._classes = classes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and id(value) in self._classes:
            return _class_by_id, (id(value),)
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise ValueError("a tensor requires a gradient")
        if not _is_plain(value):
            return NotImplemented
        number = self.numbers.setdefault(extent_of(value), len(self.numbers))
        if number == len(self.storages):
            self.storages.append(bytes_of(torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())))
        return _tensor_in_storage, (number, value.dtype, value.storage_offset(), value.shape, value.stride())


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: Sequence[torch.Tensor], classes: Mapping[int, type]) -> None:
        super().__init__(io.BytesIO(bytes_of(parts[0])))
        # These don't refer to `self`, or the storages would wait for the garbage collector.
        self._makers: dict[str, Any] = {
            _class_by_id.__name__: partial(_class_by_id, classes=classes),
            _tensor_in_storage.__name__: partial(_tensor_in_storage, storages=parts[1:]),
        }

    def find_class(self, module: str, name: str) -> Any:
        return self._makers[name] if module == __name__ else super().find_class(module, name)


def _class_by_id(number: int, *, classes: Mapping[int, type]) -> type:
    return classes[number]


def _tensor_in_storage(
    number: int, dtype: torch.dtype, *layout: Any, storages: Sequence[torch.Tensor]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storages[number].untyped_storage(), *layout)


def _is_plain(value: Any) -> bool:
    """Whether a storage, a type and a layout are all there is to this tensor."""
    if type(value) is not torch.Tensor or not is_dense(value) or not value.is_cpu or vars(value):
        return False
    return value.numel() > 0 and not (
        value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
    )
