"""An epoch's order: a pure function of the data, the plan and the epoch.

Data that can seek is cut into equal lanes. Each is read round from a random row, and their rows are dealt
out in turn. That sequence is cut into windows, and each window is shuffled. So every window samples the
whole data set, and yet a reader needs only one window in memory and one cursor for each lane.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raytrainer._core.seeds import derive_seed
from raytrainer._core.settings import Plan

ORDER_VERSION = 1
"""Recorded in each checkpoint. A position means nothing under another order."""
LANES = 64
_MOST_WINDOW_ROWS, _MOST_WINDOW_BYTES = 1 << 16, 1 << 28


def window_for(plan: Plan, row_bytes: int) -> int:
    """A power of two by default, so that it hardly depends on which rows were measured."""
    fitting = max(1, _MOST_WINDOW_BYTES // max(1, row_bytes))
    return plan.shuffle_window or min(_MOST_WINDOW_ROWS, 1 << fitting.bit_length() - 1)


@dataclass(frozen=True)
class Order:
    rows: int
    """The row count. For a stream, the rows seen so far, which settles the order of its full windows."""
    window: int = 1
    seed: int = 0
    epoch: int = 0
    lanes: int = 1

    @classmethod
    def of(cls, plan: Plan, epoch: int, rows: int, window: int, lanes: int = 1) -> "Order":
        if not plan.shuffle:
            return cls(rows, 1, plan.seed, epoch)
        return cls(rows, window, plan.seed, epoch, min(lanes, rows) if rows > window else 1)

    @property
    def is_the_datas_own(self) -> bool:
        return self.window == self.lanes == 1

    def windows_at(self, positions: range) -> range:
        return range(positions.start // self.window, (positions.stop - 1) // self.window + 1)

    def rows_at(self, positions: range) -> np.ndarray:
        """The numbers of the rows, in the data's own order, that take these positions in the epoch."""
        if self.is_the_datas_own:
            return np.arange(positions.start, positions.stop)
        starts = [(window, window * self.window) for window in self.windows_at(positions)]
        return np.concatenate(
            [
                _window_rows(self, window)[max(0, positions.start - at) : positions.stop - at]
                for window, at in starts
            ]
        )

    def runs_in(self, window: int) -> list[list[range]]:
        """For each lane, the rows that it gives to a window: one run, or two where it comes round."""
        start, stop = window * self.window, min(self.rows, (window + 1) * self.window)
        lanes = []
        for lane, (first, size, offset) in enumerate(zip(*_lanes(self), strict=True)):
            before, after = (len(range(lane, place, self.lanes)) for place in (start, stop))
            at = (offset + before) % size
            end = at + after - before
            runs = [range(first + at, first + min(end, size)), range(first, first + end - size)]
            lanes.append([run for run in runs if run])
        return lanes


@lru_cache(maxsize=4)
def _window_rows(order: Order, window: int) -> np.ndarray:
    start = window * order.window
    places = start + _random(order, "window", window).permutation(min(order.window, order.rows - start))
    firsts, sizes, offsets = (each[places % order.lanes] for each in _lanes(order))
    return firsts + (offsets + places // order.lanes) % sizes


@lru_cache(maxsize=4)
def _lanes(order: Order) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each lane's first row, its length, and how far into it this epoch starts."""
    sizes = np.array([len(range(lane, order.rows, order.lanes)) for lane in range(order.lanes)])
    shares = _random(order, "lanes").random_sample(order.lanes) if order.lanes > 1 else 0
    return np.cumsum(sizes) - sizes, sizes, (shares * sizes).astype(np.int64)


def _random(order: Order, *what: int | str) -> np.random.RandomState:
    # NumPy promises never to change RandomState's output. It makes no such promise for Generator.
    return np.random.RandomState(derive_seed(order.seed, "order", order.epoch, *what))
