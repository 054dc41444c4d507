"""Writes the safetensors format with at most one copy of each tensor, from any device. The library makes three."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch

LENGTH_BYTES = 8
Allocate = Callable[[int], memoryview]
_PIECE_BYTES = 1 << 20


def fresh_memory(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class TensorFile:
    """The layout of a file. It refers to its tensors, and reads their values only when asked for bytes."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
        names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # This order aligns every tensor.
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name in names:
            tensor = tensors[name]
            offsets = [end, end := end + tensor.nbytes]
            header[name] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH_BYTES)
        self.header = len(text).to_bytes(LENGTH_BYTES, "little") + text
        self.names = names
        """The tensors' names, in the order in which their bytes follow the header."""
        self._tensors = [tensors[name] for name in names if tensors[name].numel()]
        self.size = len(self.header) + end

    def copy(self, allocate: Allocate = fresh_memory) -> memoryview:
        content = allocate(self.size)
        self.copy_into(content)
        return content

    def copy_into(self, content: memoryview, chosen: Callable[[torch.Tensor], bool] = lambda _: True) -> None:
        """Put the header and the chosen tensors in their places in `content`, and leave the rest as it is."""
        content[: len(self.header)] = self.header
        _copy_into(content[len(self.header) :], self._tensors, chosen)

    def pieces(self) -> Iterator[memoryview]:
        """The file's bytes, with no copy of the whole: the header, then large tensors alone and small ones joined."""
        yield memoryview(self.header)
        for run in self._runs():
            yield bytes_of(run[0]) if len(run) == 1 else _copy_into(fresh_memory(_size_of(run)), run)

    def piece_sizes(self) -> list[int]:
        return [len(self.header), *map(_size_of, self._runs())]

    def _runs(self) -> list[list[torch.Tensor]]:
        runs: list[list[torch.Tensor]] = []
        room = 0
        for tensor in self._tensors:
            if tensor.nbytes > room:
                runs.append([])
                room = _PIECE_BYTES
            runs[-1].append(tensor)
            room -= tensor.nbytes
        return runs


def pack(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> memoryview:
    return TensorFile(tensors, metadata).copy()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's values in row-major order. For a contiguous CPU tensor this is its own memory."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    # `numpy()` forbids resizing a storage for good. DLPack gives the same memory a storage of its own.
    return torch.from_dlpack(flat).numpy().data


def can_pack(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        return bool(_name_of(tensor.dtype))
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        return False


def header_of(content: bytes | memoryview) -> bytes:
    return bytes(content[: LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")])


def _size_of(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _copy_into(
    memory: memoryview,
    tensors: Sequence[torch.Tensor],
    chosen: Callable[[torch.Tensor], bool] = lambda _: True,
) -> memoryview:
    offset = 0
    for tensor in tensors:
        if chosen(tensor):
            place = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            place.view(tensor.shape).copy_(tensor.detach())
        offset += tensor.nbytes
    return memory


@cache
def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"sample": torch.empty(1, dtype=dtype, device="cpu")})
    return json.loads(header_of(sample)[LENGTH_BYTES:])["sample"]["dtype"]
