"""Memory for copies of the state, used again and again: fresh pages cost more than the copy itself."""

import weakref

import numpy as np


class BufferPool:
    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def lend(self, size: int) -> memoryview:
        """It comes back by itself once nothing refers to it, not even a write or a message under way."""
        fitting = [at for at, spare in enumerate(self._free) if size <= len(spare) <= _with_slack(size, 2)]
        if not fitting:
            self.drop()
        memory = self._free.pop(fitting[0]) if fitting else np.empty(_with_slack(size), np.uint8)
        lent = memory[:size]
        weakref.finalize(lent, self._free.append, memory)
        return lent.data

    def drop(self) -> None:
        self._free.clear()


def _with_slack(size: int, times: int = 1) -> int:
    """Headers and metric states differ a little from copy to copy."""
    return size + times * (size // 64 + 4096)
