"""A worker's loader: it fetches blocks and gathers rows ahead of the step that needs them."""

import queue
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer._data import columns
from raytrainer._data.feed import Block, View

Columns = dict[str, np.ndarray]

# Rows are gathered for many micro-batches at once, since each call into Arrow has a fixed cost.
_GATHER_BYTES = 1 << 22
_MOST_PER_GATHER = 256
_GATHERS_AHEAD = 2
# A held block pins shared memory, but it outlives the node that made it.
HELD_BYTES = 1 << 30
_PASSING_BYTES = 1 << 24


class Loader:
    """One for each data set. It keeps the blocks that it has used, up to a bound."""

    def __init__(self) -> None:
        self._held: OrderedDict[str, pa.RecordBatch] = OrderedDict()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def read(
        self, view: View, spans: Iterable[range], idle: Callable[[], None]
    ) -> Generator[Columns, None, None]:
        """The columns for each span of positions. `idle` is called while waiting, and may raise."""
        self._keep_only({block.key for block in view.blocks})
        ready: queue.Queue[list[Columns] | Exception | None] = queue.Queue(_GATHERS_AHEAD)
        abandoned = threading.Event()

        def produce() -> None:
            try:
                for gathered in self._gathers(view, iter(spans)):
                    ready.put(gathered)
                    if abandoned.is_set():
                        return
                ready.put(None)
            except Exception as error:
                ready.put(error)

        threading.Thread(target=produce, name="raytrainer-loader", daemon=True).start()
        try:
            while (item := _next(ready, idle)) is not None:
                if isinstance(item, Exception):
                    raise item
                yield from item
        finally:
            abandoned.set()
            while not ready.empty():  # makes room for the producer's last put
                ready.get_nowait()

    def warm(self, view: View) -> None:
        """Fetch blocks up to the bound, so that they are at hand if their node is lost."""
        for block in view.blocks[:1] if view.passing else view.blocks:
            if self._held_bytes < HELD_BYTES // 2:
                self._load(block, view).take([0])  # Arrow's first call imports for seconds

    def _gathers(self, view: View, spans: Iterator[range]) -> Iterator[list[Columns]]:
        starts = np.cumsum([view.first_row, *(block.rows for block in view.blocks)])
        count = 1
        while group := list(islice(spans, count)):
            gathered = self._gather(view, starts, [view.order.rows_at(span) for span in group])
            yield gathered
            size = sum(map(_approximate_bytes, gathered[0].values()))
            count = max(1, min(2 * count, _MOST_PER_GATHER, _GATHER_BYTES // max(1, size)))

    def _gather(self, view: View, starts: np.ndarray, wanted: list[np.ndarray]) -> list[Columns]:
        """Each micro-batch is converted by itself, so its types don't depend on its neighbours."""
        rows = np.concatenate(wanted)
        homes = np.searchsorted(starts, rows, side="right") - 1
        by_home = np.argsort(homes, kind="stable")
        pieces = []
        for picks in np.split(by_home, np.flatnonzero(np.diff(homes[by_home])) + 1):
            home = homes[picks[0]]
            pieces.append(self._load(view.blocks[home], view).take(rows[picks] - starts[home]))
        back = np.argsort(by_home)
        if any(piece.schema != pieces[0].schema for piece in pieces):
            if len(wanted) > 1:
                return [self._gather(view, starts, [each])[0] for each in wanted]
            names = pieces[0].schema.names
            return [{name: columns.join([piece[name] for piece in pieces])[back] for name in names}]
        table = pa.concat_batches(pieces).take(back) if len(pieces) > 1 else pieces[0]
        named = list(zip(table.schema.names, table.columns, strict=True))
        return [
            {name: columns.to_numpy(column.slice(start, stop - start)) for name, column in named}
            for start, stop in pairwise(accumulate(map(len, wanted), initial=0))
        ]

    def _load(self, block: Block, view: View) -> pa.RecordBatch:
        with self._lock:
            if block.key in self._held:
                self._held.move_to_end(block.key)
                return self._held[block.key]
        (batch,) = block.load().combine_chunks().to_batches()
        with self._lock:
            if self._held.setdefault(block.key, batch) is batch:
                self._held_bytes += batch.nbytes
            while self._held_bytes > (_PASSING_BYTES if view.passing else HELD_BYTES) and len(self._held) > 1:
                self._held_bytes -= self._held.popitem(last=False)[1].nbytes
        return batch

    def _keep_only(self, keys: set[str]) -> None:
        with self._lock:
            for key in self._held.keys() - keys:
                self._held_bytes -= self._held.pop(key).nbytes


def _next(ready: "queue.Queue[Any]", idle: Callable[[], None]) -> Any:
    while True:
        try:
            return ready.get(timeout=0.05)
        except queue.Empty:
            idle()


def _approximate_bytes(column: np.ndarray) -> int:
    if column.dtype != object:
        return column.nbytes
    return sum(row.nbytes if isinstance(row, np.ndarray) else sys.getsizeof(row) for row in column)
