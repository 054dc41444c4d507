"""The header of a part, which says what the part holds and where each tensor's bytes lie."""

import json
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raytrainer._core.errors import DamagedError, parsing
from raytrainer._core.tensorfile import LENGTH_BYTES

_ENTRIES = "raytrainer.entries"


@dataclass(frozen=True)
class Extent:
    """Where one tensor's bytes lie."""

    part: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class TensorExtents:
    """A tensor whose bytes are those of its extents, one after the other."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: list[Extent]

    def meta(self) -> torch.Tensor:
        """A tensor of this type and shape that takes no memory."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def metadata_of(entries: list[dict[str, Any]], dtypes: dict[str, torch.dtype]) -> dict[str, str]:
    """The safetensors metadata in which `Header` finds a part's entries and its tensors' types."""
    names = {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()}
    return {_ENTRIES: json.dumps({"entries": entries, "dtypes": names})}


class Header:
    """A safetensors header: a length, then JSON that gives each tensor's shape and bytes."""

    def __init__(self, part: int, raw: bytes) -> None:
        self.tensors = json.loads(raw[LENGTH_BYTES:])
        index = json.loads(self.tensors.pop("__metadata__")[_ENTRIES])
        self.entries: list[dict[str, Any]] = index["entries"]
        self.dtypes: dict[str, str] = index["dtypes"]
        self.extents = {
            name: Extent(part, *(len(raw) + operator.index(offset) for offset in tensor["data_offsets"]))
            for name, tensor in self.tensors.items()
        }

    def describe(self, name: str) -> TensorExtents:
        """A tensor's type, shape and place, checked against each other."""
        with parsing("the index of a part"):
            dtype, shape = vars(torch)[self.dtypes[name]], tuple(self.tensors[name]["shape"])
            stored = TensorExtents(dtype, shape, [self.extents[name]])
            if not isinstance(dtype, torch.dtype) or stored.meta().nbytes != self.extents[name].size:
                raise DamagedError(f"the shape of {name} doesn't fit its bytes")
        return stored

    def tensor(self, name: str, content: np.ndarray) -> torch.Tensor:
        dtype, shape = vars(torch)[self.dtypes[name]], self.tensors[name]["shape"]
        return (
            torch.from_numpy(content).view(dtype).view(shape)
            if len(content)
            else torch.empty(shape, dtype=dtype)
        )
