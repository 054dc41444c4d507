"""Writes the safetensors format with one copy of each tensor, from any device. The library makes three."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch

LENGTH_BYTES = 8
Allocate = Callable[[int], memoryview]


def fresh_memory(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def pack(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], allocate: Allocate = fresh_memory
) -> memoryview:
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    content = allocate(len(head) + end)
    content[: len(head)] = head
    for name in names:
        if (tensor := tensors[name]).numel():
            offset = len(head) + header[name]["data_offsets"][0]
            place = torch.frombuffer(content, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            place.view(tensor.shape).copy_(tensor.detach())
    return content


def can_pack(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        return bool(_name_of(tensor.dtype))
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        return False


def header_of(content: bytes | memoryview) -> bytes:
    return bytes(content[: LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")])


@cache
def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"sample": torch.empty(1, dtype=dtype, device="cpu")})
    return json.loads(header_of(sample)[LENGTH_BYTES:])["sample"]["dtype"]
