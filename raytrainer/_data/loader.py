"""A worker's loader: it fetches blocks and gathers rows ahead of the step that needs them."""

import queue
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer._data.feed import Block, View
from raytrainer._data.gather import Loaded, gather
from raytrainer._data.threads import on_a_spare_thread
from raytrainer._data.value_types import converted

Columns = dict[str, np.ndarray]

# Rows are gathered for many micro-batches at once, since each call into Arrow has a fixed cost.
_GATHER_BYTES = 1 << 22
_MOST_PER_GATHER = 256
_GATHERS_AHEAD = 2
# A held block pins shared memory, but it outlives the node that made it.
HELD_BYTES = 1 << 30
_PASSING_BYTES = 1 << 24
_LONGEST_FETCH_SECONDS = 5


class Loader:
    """One for each data set. It keeps the blocks that it has used, up to a bound."""

    def __init__(self) -> None:
        self._held: OrderedDict[str, Loaded] = OrderedDict()
        self._held_bytes = 0
        self._fetches, self._closed = 0, False
        self._lock = threading.Condition()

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

        on_a_spare_thread(produce)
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
                self._load(block, view).chunks[0].batch.take([0])  # Arrow's first call imports for seconds

    def warm_soon(self, view: View) -> None:
        def warm() -> None:
            with suppress(Exception):  # whoever needs that block meets it again
                self.warm(view)

        on_a_spare_thread(warm)

    def close(self) -> None:
        """Before Ray shuts down in this process: a fetch that outlasts it corrupts the heap."""
        with self._lock:
            self._closed = True
            self._lock.wait_for(lambda: not self._fetches, _LONGEST_FETCH_SECONDS)

    def _gathers(self, view: View, spans: Iterator[range]) -> Iterator[list[Columns]]:
        starts = np.cumsum([view.first_row, *(block.rows for block in view.blocks)])
        count = 1
        while group := list(islice(spans, count)):
            first, last = min(span.start for span in group), max(span.stop for span in group)
            around = view.order.rows_at(range(first, last))
            rows = np.concatenate([around[span.start - first : span.stop - first] for span in group])
            homes = np.unique(np.searchsorted(starts, rows, side="right") - 1)
            blocks = {starts[home]: self._load(view.blocks[home], view) for home in homes}
            gathered = gather(blocks, rows, list(map(len, group)))
            yield [converted(each, view.types) for each in gathered] if view.types else gathered
            size = sum(map(_approximate_bytes, gathered[0].values()))
            count = max(1, min(2 * count, _MOST_PER_GATHER, _GATHER_BYTES // max(1, size)))

    def _load(self, block: Block, view: View) -> Loaded:
        with self._lock:
            if block.key in self._held:
                self._held.move_to_end(block.key)
                return self._held[block.key]
        loaded, most = Loaded(self._fetch(block)), _PASSING_BYTES if view.passing else HELD_BYTES
        with self._lock:
            if self._held.setdefault(block.key, loaded) is loaded:
                self._held_bytes += loaded.nbytes
            while self._held_bytes > most and len(self._held) > 1:
                self._held_bytes -= self._held.popitem(last=False)[1].nbytes
        return loaded

    def _fetch(self, block: Block) -> pa.Table:
        with self._lock:
            if self._closed:
                raise RuntimeError("the loader is closed")
            self._fetches += 1
        try:
            return block.load()
        finally:
            with self._lock:
                self._fetches -= 1
                self._lock.notify_all()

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
