"""An epoch's order: a pure function of the row count, the plan and the epoch.

Where the data can seek, fixed chunks of rows are permuted first. The rows are then cut into windows,
and each window is shuffled. A stream needs only one window in memory to follow the same rule.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raytrainer._seeds import derive_seed
from raytrainer._settings import Plan

ORDER_VERSION = 1
"""Recorded in each checkpoint. A position means nothing under another order."""
_CHUNKS_PER_WINDOW = 64


@dataclass(frozen=True)
class Order:
    rows: int
    """The row count. For a stream, the rows seen so far, which settles the order of its full windows."""
    window: int = 1
    seed: int = 0
    epoch: int = 0
    seekable: bool = False

    @classmethod
    def of(cls, plan: Plan, epoch: int, rows: int, *, seekable: bool) -> "Order":
        return cls(rows, plan.shuffle_window, plan.seed, epoch, seekable) if plan.shuffle else cls(rows)

    def rows_at(self, positions: range) -> np.ndarray:
        """The numbers of the rows, in the data's own order, that take these positions in the epoch."""
        if self.window == 1 and not self.seekable:
            return np.arange(positions.start, positions.stop)
        windows = range(positions.start // self.window, (positions.stop - 1) // self.window + 1)
        starts = [(window, window * self.window) for window in windows]
        return np.concatenate(
            [
                _window_rows(self, window)[max(0, positions.start - at) : positions.stop - at]
                for window, at in starts
            ]
        )


@lru_cache(maxsize=2)
def _window_rows(order: Order, window: int) -> np.ndarray:
    start = window * order.window
    places = start + _permutation(min(order.window, order.rows - start), order, "window", window)
    if not order.seekable or order.rows <= order.window:
        return places
    sources, starts = _chunk_layout(order)
    chunks = np.searchsorted(starts, places, side="right") - 1
    return sources[chunks] + places - starts[chunks]


@lru_cache(maxsize=2)
def _chunk_layout(order: Order) -> tuple[np.ndarray, np.ndarray]:
    """For each chunk in permuted order: its first row in the data, and its first place in the epoch."""
    size = max(1, order.window // _CHUNKS_PER_WINDOW)
    sources = size * _permutation(-(-order.rows // size), order, "chunks")
    sizes = np.minimum(size, order.rows - sources)
    return sources, np.cumsum(sizes) - sizes


def _permutation(count: int, order: Order, *what: int | str) -> np.ndarray:
    # NumPy promises never to change RandomState's output. It makes no such promise for Generator.
    return np.random.RandomState(derive_seed(order.seed, "order", order.epoch, *what)).permutation(count)
