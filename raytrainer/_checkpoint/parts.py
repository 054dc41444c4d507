"""One worker's part of the state as a safetensors file, and reading by name across all parts.

The same bytes serve as a checkpoint file and as a snapshot in memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from raytrainer._checkpoint.chunks import Assembly, Chunk, joined
from raytrainer._checkpoint.header import Extent, Header, TensorExtents, metadata_of
from raytrainer._core import codec
from raytrainer._core.errors import DamagedError, parsing
from raytrainer._core.state import Alias, Key, Rows, State, Want
from raytrainer._core.tensorfile import TensorFile, header_of

ReadExtents = Callable[[Sequence[Extent]], Iterable[np.ndarray]]
"""Gives each extent's bytes in turn. They are writable, and the caller may keep them."""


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
    return TensorFile(tensors, metadata_of(entries, {name: tensor.dtype for name, tensor in tensors.items()}))


class Parts:
    """A `SavedState` over all workers' parts. It reads only the tensors that it is asked for."""

    def __init__(self, headers: Sequence[bytes], read: ReadExtents) -> None:
        self.read = read
        self._chunks: dict[Key, list[Chunk]] = defaultdict(list)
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
        return cls([header_of(content)], lambda extents: (np.array(view[e.start : e.stop]) for e in extents))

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

    def dense(self, key: Key) -> TensorExtents | None:
        """Describe a whole value from checked headers, or return None if it is no dense tensor."""
        with parsing("the index of a part"):
            chunks = self._overlapping(key, None)
            return chunks[0].dense() if len(chunks) == 1 else joined(chunks)

    def only_chunk(self, key: Key) -> Chunk:
        """The chunk of a value that is no dense tensor. Such a value is never divided."""
        if len(chunks := self._overlapping(key, None)) != 1:
            raise DamagedError(f"{key} is not stored exactly once")
        return chunks[0]

    def fetch(self, wanted: Sequence[Want], into: Mapping[Want, torch.Tensor] = {}) -> dict[Want, Any]:
        """Read the values. Beside them it holds one chunk, and what `read` has read ahead.

        It leaves `into` alone, since a file may be damaged, or be from a version whose modules convert it.
        """
        assemblies: dict[Want, Assembly] = {}
        needed_by: dict[Chunk, list[Assembly]] = defaultdict(list)
        with parsing("the index of a part"):
            stored = {(key, rows): (self._aliases.get(key, key), rows) for key, rows in wanted}
            for want, source in stored.items():
                if source not in assemblies:
                    assemblies[source] = Assembly(chunks := self._overlapping(*want), want[1])
                    for chunk in chunks:
                        needed_by[chunk].append(assemblies[source])
            extents = [chunk.header.extents[name] for chunk in needed_by for name in chunk.tensor_names()]
        # A snapshot's read is a collective, so there is exactly one call, even if nothing is wanted.
        contents = iter(self.read(extents))
        for chunk, users in needed_by.items():
            value = chunk.decode(contents)
            for assembly in users:
                assembly.add(chunk, value)
            del value  # Otherwise it would stay alive while the next chunk is read.
        return {want: assemblies[source].value for want, source in stored.items()}

    def _index(self, header: Header, entry: dict[str, Any]) -> None:
        key = tuple(entry["key"])
        self._under[key[:-1]][key] = None
        if "shape" in entry:
            self._shapes[key] = tuple(entry["shape"])
        if "alias" in entry:
            self._aliases[key] = tuple(entry["alias"])
        if "value" in entry:
            self._chunks[key].append(Chunk(header, entry["value"], None))
        for chunk in entry.get("chunks", ()):
            rows = range(chunk["offset"], chunk["offset"] + chunk["rows"])
            self._chunks[key].append(Chunk(header, chunk["value"], rows))

    def _overlapping(self, key: Key, rows: range | None) -> list[Chunk]:
        chunks = sorted(
            self._chunks[self._aliases.get(key, key)], key=lambda c: c.rows.start if c.rows else 0
        )
        return [
            c
            for c in chunks
            if not (rows and c.rows) or (c.rows.start < rows.stop and rows.start < c.rows.stop)
        ]
