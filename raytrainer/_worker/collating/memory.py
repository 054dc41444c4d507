"""Lets the helper give up its share of the worker's large allocations.

After a fork, each page that the worker writes is copied, and the helper holds on to the old one. So it would come to
hold a second model, with its optimizer state and its snapshots.
"""

import ctypes
import gc
import mmap
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from raytrainer._comm.buffer_pool import BufferPool
from raytrainer._engine.introspection import is_dense

_MIN_BYTES = 1 << 16
_PROT_NONE = 0


class LargeAllocations:
    """The tensors and byte buffers in this process's memory. Holding them keeps their addresses from being reused."""

    def __init__(self) -> None:
        self._owners: dict[range, object] = {}
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, nn.Parameter, memoryview):
                with suppress(RuntimeError, ValueError, BufferError):  # Some have no memory, or no longer.
                    self._add(each)
            elif type(each) is BufferPool:  # The collector doesn't list NumPy arrays.
                for buffer in each.free_buffers():
                    self._add(buffer)

    def release(self, except_for: Collection[range]) -> None:
        """Call this in the helper. A later read of that memory kills the process, so it never sees a wrong value."""
        libc, page = ctypes.CDLL(None), mmap.PAGESIZE
        for extent in self._owners:
            if not any(overlap(extent, kept) for kept in except_for):
                start, stop = -(-extent.start // page) * page, extent.stop // page * page
                pages = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
                if libc.mprotect(*pages, _PROT_NONE) == 0:
                    libc.madvise(*pages, mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # The worker's next gradients will be written to its free memory.
            libc.malloc_trim(0)

    def _add(self, owner: torch.Tensor | memoryview) -> None:
        if isinstance(owner, memoryview):
            extent = extent_of(np.frombuffer(owner, np.uint8))
        elif is_dense(owner) and owner.is_cpu and not owner.is_pinned():  # A fork doesn't get pinned memory.
            extent = extent_of(owner)
        else:
            return
        if extent.start and len(extent) >= _MIN_BYTES:
            self._owners[extent] = owner


def extent_of(value: torch.Tensor | np.ndarray) -> range:
    """The addresses of an array, or of a tensor's whole storage."""
    if isinstance(value, np.ndarray):
        spans = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True) if size]
        start = value.ctypes.data + sum(span for span in spans if span < 0)
        return range(start, start + sum(map(abs, spans)) + value.itemsize)
    storage = value.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
