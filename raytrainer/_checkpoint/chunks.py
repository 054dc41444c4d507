"""The chunks in which a value is stored, and joining a tensor's rows from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from raytrainer._checkpoint.header import Header, TensorExtents
from raytrainer._core import codec
from raytrainer._core.errors import DamagedError, parsing


@dataclass(frozen=True, eq=False)
class Chunk:
    """A whole value, or some rows of a tensor, in one part. `node` is its encoding by the codec."""

    header: Header
    node: Any
    rows: range | None

    def tensor_names(self) -> list[str]:
        return _tensor_names(self.node)

    def decode(self, contents: Iterator[np.ndarray]) -> Any:
        """Build the value. It takes the bytes of each of its tensors from `contents`, in the order of their names."""
        own = {name: next(contents) for name in self.tensor_names()}
        with parsing("a value in a part"):
            return codec.decode(self.node, lambda name: self.header.tensor(name, own[name]))

    def dense(self) -> TensorExtents | None:
        """Describe the value without reading it, or return None if it is no dense tensor."""
        match self.node:
            case {"tensor": str(name)}:
                return self.header.describe(name)
            case {"complex": {"tensor": str(name)}}:
                real = self.header.describe(name)
                with parsing("the index of a part"):
                    value = torch.view_as_complex(real.meta())
                return replace(real, dtype=value.dtype, shape=tuple(value.shape))
        return None


def joined(chunks: Sequence[Chunk]) -> TensorExtents:
    """Describe the tensor that consecutive chunks form together."""
    pieces = [piece for chunk in chunks if (piece := chunk.dense()) and piece.shape]
    if len(pieces) == len(chunks) and len({(piece.shape[1:], piece.dtype) for piece in pieces}) == 1:
        runs = [chunk.rows or range(piece.shape[0]) for chunk, piece in zip(chunks, pieces, strict=True)]
        lengths = [run.stop - run.start for run in runs]
        if lengths == [piece.shape[0] for piece in pieces] and all(
            left.stop == right.start for left, right in pairwise(runs)
        ):
            extents = [extent for piece in pieces for extent in piece.extents]
            return TensorExtents(pieces[0].dtype, (sum(lengths), *pieces[0].shape[1:]), extents)
    raise DamagedError("the chunks of a tensor don't join up")


class Assembly:
    """One wanted value. Its rows are copied in as each chunk arrives, so that the chunk can then be freed."""

    value: Any = None

    def __init__(self, chunks: Sequence[Chunk], rows: range | None) -> None:
        self._rows: range | None = None
        if len(chunks) != 1 or chunks[0].rows != rows:
            length, first = joined(chunks).shape[0], _first_row(chunks[0])
            held = range(first, first + length)
            self._rows = held if rows is None else _overlap(held, rows)

    def add(self, chunk: Chunk, value: Any) -> None:
        if (rows := self._rows) is None:
            self.value = value
            return
        if self.value is None:
            self.value = value.new_empty((len(rows), *value.shape[1:]))
        first = _first_row(chunk)
        if shared := _overlap(rows, range(first, first + len(value))):
            target = self.value.narrow(0, shared.start - rows.start, len(shared))
            target.copy_(value.narrow(0, shared.start - first, len(shared)))


def _first_row(chunk: Chunk) -> int:
    return chunk.rows.start if chunk.rows else 0


def _overlap(left: range, right: range) -> range:
    return range(max(left.start, right.start), min(left.stop, right.stop))


def _tensor_names(node: Any) -> list[str]:
    if isinstance(node, dict):
        return [node["tensor"]] if "tensor" in node else _tensor_names(list(node.values()))
    return [name for item in node for name in _tensor_names(item)] if isinstance(node, list) else []
