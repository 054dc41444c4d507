"""Memory for the weights and gradients that travel. On a CPU it is reused, as a GPU's allocator would do.

A fully sharded worker has glibc unmap what it frees, so each new buffer would cost a fault for every page.
"""

import mmap
import weakref
from contextlib import suppress

import torch


class FlatBuffers:
    """It never keeps more than the most that was in use at once, plus one buffer."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type != "cpu" or not numel:
            return torch.empty(numel, dtype=dtype, device=device)
        view = memoryview(memory := self._take(numel * dtype.itemsize))
        weakref.finalize(view, self._give_back, memory, self._free).atexit = False
        return torch.frombuffer(view, dtype=dtype)

    def clear(self) -> None:
        """Free what is unused. What is still in use is freed with its tensor."""
        self._free.clear()
        self._free = []

    def _give_back(self, memory: mmap.mmap, free: list[mmap.mmap]) -> None:
        if free is self._free:
            free.append(memory)

    def _take(self, size: int) -> mmap.mmap:
        # Other threads only ever append, so a position stays valid.
        for position, memory in enumerate(self._free):
            if len(memory) == size:
                return self._free.pop(position)
        freed = 0
        while self._free and freed < size:
            freed += len(self._free.pop(0))
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"can't allocate memory: {size:,} bytes") from error
        with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory
