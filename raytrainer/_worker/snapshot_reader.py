"""Reads a snapshot from the workers' memory, and moves only the bytes that a worker lacks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from raytrainer._checkpoint.header import Extent, TensorExtents
from raytrainer._checkpoint.parts import Parts
from raytrainer._comm.group import Group
from raytrainer._core.state import Key, Want
from raytrainer._core.tensorfile import bytes_of, fresh_memory, header_of
from raytrainer._worker.snapshots import HeldSnapshot

_ALIGNMENT = 64


class _Read(NamedTuple):
    extent: Extent
    target: memoryview
    compare: bool = False
    """Whether the target may hold the right bytes already, as a frozen weight does."""


class _Request(NamedTuple):
    extent: Extent
    digest: str
    """That of the bytes which the worker has already, or empty."""

    def __str__(self) -> str:
        return f"{self.extent.part} {self.extent.start} {self.extent.stop} {self.digest}"

    @classmethod
    def parse(cls, text: str) -> Self:
        *numbers, digest = text.split(" ")
        return cls(Extent(*map(int, numbers)), digest)


class SnapshotReader:
    """A `SavedState`. All workers must construct it and fetch together, since each serves the others' requests."""

    def __init__(self, snapshot: HeldSnapshot, parts: Mapping[int, memoryview], group: Group) -> None:
        transport = self._transport = _Transport(parts, snapshot.holders, group)
        self._index = Parts(transport.headers(), transport.read)

    def under(self, *prefix: str) -> list[Key]:
        return self._index.under(*prefix)

    def shape(self, key: Key) -> tuple[int, ...] | None:
        return self._index.shape(key)

    def fetch(self, wanted: Sequence[Want], into: Mapping[Want, torch.Tensor] = {}) -> dict[Want, Any]:
        located = {want: saved for want in wanted if (saved := self._index.locate(want))}
        # For a contiguous CPU tensor this is no copy.
        live = {
            want: into[want].detach().cpu().contiguous()
            for want, saved in located.items()
            if want in into and (into[want].dtype, into[want].shape) == (saved.dtype, saved.shape)
        }
        tensors = live | _allocate({want: saved for want, saved in located.items() if want not in live})
        reads = {}
        for want, saved in located.items():
            memory = bytes_of(tensor := tensors[want])
            for extent in saved.extents:
                # With this key, a tied weight is read only once.
                reads[extent, tensor.data_ptr()] = _Read(extent, memory[: extent.size], compare=want in live)
                memory = memory[extent.size :]
        self._transport.fill(list(reads.values()))
        return tensors | self._index.fetch([want for want in wanted if want not in tensors])


class _Transport:
    def __init__(self, parts: Mapping[int, memoryview], holders: Sequence[int], group: Group) -> None:
        self._parts, self._holders, self._group = parts, holders, group

    def headers(self) -> list[bytes]:
        served = [part for part, holder in enumerate(self._holders) if holder == self._group.rank]
        shares = self._group.share([(part, header_of(self._parts[part]).hex()) for part in served])
        return [bytes.fromhex(header) for _, header in sorted(pair for share in shares for pair in share)]

    def read(self, extents: Sequence[Extent]) -> list[np.ndarray]:
        reads = [_Read(extent, fresh_memory(extent.size)) for extent in extents]
        self.fill(reads)
        return [np.asarray(read.target) for read in reads]

    def fill(self, reads: Sequence[_Read]) -> None:
        """Copy from the parts that are held here, and receive the rest from their holders."""
        group, remote = self._group, defaultdict[_Request, list[memoryview]](list)
        for extent, target, compare in reads:
            if extent.part in self._parts:
                target[:] = self._held(extent)
            else:
                remote[_Request(extent, _digest(target) if compare else "")].append(target)
        if not (requests := self._all_requests(remote)):
            return
        served = [each for each in requests if self._holders[each.extent.part] == group.rank]
        held_digest = cache(lambda extent: _digest(self._held(extent)))
        equal = {each for each in served if each.digest and each.digest == held_digest(each.extent)}
        for each in self._all_requests(equal):
            del requests[each]
        outgoing = [
            (rank, self._held(each.extent)) for each in served for rank in _ranks_in(requests.get(each, 0))
        ]
        incoming = [(self._holders[each.extent.part], remote[each][0]) for each in requests if each in remote]
        group.swap(outgoing, incoming)
        for first, *others in remote.values():
            for target in others:
                target[:] = first

    def _all_requests(self, own: Iterable[_Request]) -> dict[_Request, int]:
        """Each request of any worker, in the same order on all, with a bit set for each rank that makes it.

        Most workers want the same weights. Unmerged, their requests would grow with the square of their number.
        """
        merged = self._group.merge(dict.fromkeys(map(str, own), 1 << self._group.rank), _unite)
        return {_Request.parse(text): ranks for text, ranks in merged.items()}

    def _held(self, extent: Extent) -> memoryview:
        return self._parts[extent.part][extent.start : extent.stop]


def _unite(requests: list[dict[str, int]]) -> dict[str, int]:
    united = defaultdict[str, int](int)
    for each in requests:
        for text, ranks in each.items():
            united[text] |= ranks
    return united


def _ranks_in(bits: int) -> list[int]:
    return [rank for rank in range(bits.bit_length()) if bits >> rank & 1]


def _allocate(located: Mapping[Want, TensorExtents]) -> dict[Want, torch.Tensor]:
    """The tensors lie in one allocation, which is large enough for huge pages. Faults cost more than the copy."""
    sizes = [sum(extent.size for extent in saved.extents) for saved in located.values()]
    memory = np.empty(sum(sizes) + _ALIGNMENT * len(sizes), np.uint8)
    tensors = {}
    for (want, saved), size in zip(located.items(), sizes, strict=True):
        start = -memory.ctypes.data % _ALIGNMENT
        tensors[want] = torch.frombuffer(memory[start : start + size], dtype=saved.dtype).view(saved.shape)
        memory = memory[start + size :]
    return tensors


def _digest(content: memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)
