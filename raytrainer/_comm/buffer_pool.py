"""Reuses the memory for copies of the state, since faulting in new pages costs more than the copy itself."""

import weakref

import numpy as np


class BufferPool:
    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    @property
    def free_bytes(self) -> int:
        return sum(map(len, self._free))

    def free_buffers(self) -> list[memoryview]:
        return [each.data for each in self._free]

    def allocate(self, size: int) -> memoryview:
        """The memory returns to the pool once nothing refers to it, not even a write or a message under way."""
        fitting = [at for at, free in enumerate(self._free) if size <= len(free) <= _with_slack(size, 2)]
        if not fitting:
            self.clear()
        memory = self._free.pop(fitting[0]) if fitting else np.empty(_with_slack(size), np.uint8)
        used = memory[:size]
        weakref.finalize(used, self._free.append, memory)
        return used.data

    def clear(self) -> None:
        self._free.clear()


def _with_slack(size: int, times: int = 1) -> int:
    """Headers and metric states differ a little in size from copy to copy."""
    return size + times * (size // 64 + 4096)
