"""One worker's part of the state as a safetensors file, and reading by name across all parts.

The same bytes serve as a checkpoint file and as a snapshot in memory.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from raytrainer._core import codec
from raytrainer._core.errors import DamagedError, parsing
from raytrainer._core.state import Alias, Key, Rows, State, Want
from raytrainer._core.tensorfile import LENGTH_BYTES, TensorFile, header_of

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


ReadExtents = Callable[[Sequence[Extent]], list[np.ndarray]]
"""Returns writable bytes that the caller may keep."""


def serialize(state: State) -> memoryview:
    return lay_out(state).copy()


def lay_out(state: State) -> TensorFile:
    """Describe `state` as a file, without copying its tensors. Each chunk records its name, whole shape and offset."""
    tensors: dict[str, torch.Tensor] = {}
    entries = []
    for key, value in state.items():
        where = "/".join(map(str, key))
        entry: dict[str, Any] = {"key": key}
        if isinstance(value, Alias):
            entry["alias"] = value.target
        elif isinstance(value, Rows):
            entry["shape"] = [value.total, *next(iter(value.parts.values())).shape[1:]]
            entry["chunks"] = [
                {
                    "offset": offset,
                    "rows": len(part),
                    "value": codec.encode(part, tensors, f"{where}@{offset}"),
                }
                for offset, part in value.parts.items()
            ]
        else:
            entry["value"] = codec.encode(value, tensors, where)
            if isinstance(value, torch.Tensor) and not value.is_sparse:
                entry["shape"] = list(value.shape)
        entries.append(entry)
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    return TensorFile(tensors, {_ENTRIES: json.dumps({"entries": entries, "dtypes": dtypes})})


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

    def tensor(self, name: str, content: np.ndarray) -> torch.Tensor:
        dtype, shape = vars(torch)[self.dtypes[name]], self.tensors[name]["shape"]
        return (
            torch.from_numpy(content).view(dtype).view(shape)
            if len(content)
            else torch.empty(shape, dtype=dtype)
        )


@dataclass(frozen=True)
class _Chunk:
    header: Header
    node: Any
    rows: range | None


class Parts:
    """A `SavedState` over all workers' parts. It reads only the tensors that it is asked for."""

    def __init__(self, headers: Sequence[bytes], read: ReadExtents) -> None:
        self._read = read
        self._chunks: dict[Key, list[_Chunk]] = defaultdict(list)
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._aliases: dict[Key, Key] = {}
        self._under: dict[Key, dict[Key, None]] = defaultdict(dict)
        for part, raw in enumerate(headers):
            with parsing(f"the header of part {part}"):
                header = Header(part, raw)
                for entry in header.entries:
                    self._index(header, entry)

    @classmethod
    def of(cls, content: bytes) -> Self:
        """One part that is in memory."""
        view = memoryview(content)
        return cls([header_of(content)], lambda extents: [np.array(view[e.start : e.stop]) for e in extents])

    def under(self, *prefix: str) -> list[Key]:
        return list(self._under.get(prefix, ()))

    def shape(self, key: Key) -> tuple[int, ...] | None:
        return self._shapes.get(self._aliases.get(key, key))

    def locate(self, want: Want) -> TensorExtents | None:
        """Where the wanted rows lie, if the value is a dense tensor with elements. It trusts the headers."""
        key, rows = want
        shape, chunks = self.shape(key), self._overlapping(key, rows)
        if shape is None or 0 in shape or not all("tensor" in chunk.node for chunk in chunks):
            return None
        extents = []
        for chunk in chunks:
            extent = chunk.header.extents[chunk.node["tensor"]]
            if rows is not None:
                held = chunk.rows or range(shape[0])
                first, last = max(rows.start, held.start), min(rows.stop, held.stop)
                start, stop = (
                    extent.start + extent.size // len(held) * (row - held.start) for row in (first, last)
                )
                extent = Extent(extent.part, start, stop)
            extents.append(extent)
        dtype = vars(torch)[chunks[0].header.dtypes[chunks[0].node["tensor"]]]
        return TensorExtents(dtype, shape if rows is None else (len(rows), *shape[1:]), extents)

    def fetch(self, wanted: Sequence[Want], into: Mapping[Want, torch.Tensor] = {}) -> dict[Want, Any]:
        """It leaves `into` alone, since a file may be damaged, or be from a version whose modules convert it."""
        with parsing("the index of a part"):
            chunks = {want: self._overlapping(*want) for want in wanted}
            extents = {
                chunk.header.extents[name]: None
                for each in chunks.values()
                for chunk in each
                for name in _tensor_names(chunk.node)
            }
        contents = dict(zip(extents, self._read(list(extents)), strict=True))

        def decode(chunk: _Chunk) -> Any:
            header = chunk.header
            with parsing("a value in a part"):
                return codec.decode(
                    chunk.node, lambda name: header.tensor(name, contents[header.extents[name]])
                )

        values = {want: list(map(decode, each)) for want, each in chunks.items()}
        return {want: _assemble(chunks[want], each, want[1]) for want, each in values.items()}

    def _index(self, header: Header, entry: dict[str, Any]) -> None:
        key = tuple(entry["key"])
        self._under[key[:-1]][key] = None
        if "shape" in entry:
            self._shapes[key] = tuple(entry["shape"])
        if "alias" in entry:
            self._aliases[key] = tuple(entry["alias"])
        if "value" in entry:
            self._chunks[key].append(_Chunk(header, entry["value"], None))
        for chunk in entry.get("chunks", ()):
            rows = range(chunk["offset"], chunk["offset"] + chunk["rows"])
            self._chunks[key].append(_Chunk(header, chunk["value"], rows))

    def _overlapping(self, key: Key, rows: range | None) -> list[_Chunk]:
        chunks = sorted(
            self._chunks[self._aliases.get(key, key)], key=lambda c: c.rows.start if c.rows else 0
        )
        return [
            c
            for c in chunks
            if not (rows and c.rows) or (c.rows.start < rows.stop and rows.start < c.rows.stop)
        ]


def _assemble(chunks: list[_Chunk], values: list[Any], rows: range | None) -> Any:
    if len(chunks) == 1 and chunks[0].rows == rows:
        return values[0]
    if not _join_up(chunks, values):
        raise DamagedError("the chunks of a tensor don't join up")
    if rows is None:
        return torch.cat(values)
    starts = [chunk.rows.start if chunk.rows else 0 for chunk in chunks]
    return torch.cat(
        [v[max(0, rows.start - at) : rows.stop - at] for v, at in zip(values, starts, strict=True)]
    )


def _join_up(chunks: list[_Chunk], values: list[Any]) -> bool:
    """This is checked beforehand, since an error from `torch.cat` may also mean that memory ran out."""
    if not all(isinstance(value, torch.Tensor) and value.ndim and not value.is_sparse for value in values):
        return False
    runs = [chunk.rows or range(len(value)) for chunk, value in zip(chunks, values, strict=True)]
    return (
        len({(value.shape[1:], value.dtype) for value in values}) == 1
        and all(len(value) == run.stop - run.start for value, run in zip(values, runs, strict=True))
        and all(left.stop == right.start for left, right in pairwise(runs))
    )


def _tensor_names(node: Any) -> list[str]:
    if isinstance(node, dict):
        return [node["tensor"]] if "tensor" in node else _tensor_names(list(node.values()))
    return [name for item in node for name in _tensor_names(item)] if isinstance(node, list) else []
