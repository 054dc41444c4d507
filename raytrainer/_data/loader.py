"""The workers' data loader."""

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
from raytrainer._data.gather import LoadedBlock, gather
from raytrainer._data.threads import run_on_reused_thread
from raytrainer._data.value_types import converted

Columns = dict[str, np.ndarray]

# Rows are gathered for many micro-batches at once, since each call into Arrow has a fixed cost.
_GATHER_BYTES = 1 << 22
_MAX_PER_GATHER = 256
_GATHERS_AHEAD = 2
# The cache is bounded because its blocks pin shared memory. In return, they survive the loss of their node.
BLOCK_CACHE_BYTES = 1 << 30
_SINGLE_USE_CACHE_BYTES = 1 << 24
_CLOSE_TIMEOUT_SECONDS = 5


class Loader:
    """Fetches blocks and gathers their rows on a background thread, ahead of the step that needs them.

    A worker has one loader for each data set. It keeps recently used blocks in a bounded cache.
    """

    def __init__(self) -> None:
        self._cache: OrderedDict[str, LoadedBlock] = OrderedDict()
        self._cache_bytes = 0
        self._fetches, self._closed = 0, False
        self._lock = threading.Condition()

    def read(
        self, view: View, ranges: Iterable[range], idle: Callable[[], None]
    ) -> Generator[Columns, None, None]:
        """Yields the columns for each range of positions. It calls `idle` while it waits, and `idle` may raise."""
        self._keep_only({block.key for block in view.blocks})
        ready: queue.Queue[list[Columns] | Exception | None] = queue.Queue(_GATHERS_AHEAD)
        abandoned = threading.Event()

        def produce() -> None:
            try:
                for gathered in self._gathers(view, iter(ranges)):
                    ready.put(gathered)
                    if abandoned.is_set():
                        return
                ready.put(None)
            except Exception as error:
                ready.put(error)

        run_on_reused_thread(produce)
        try:
            while (item := _next(ready, idle)) is not None:
                if isinstance(item, Exception):
                    raise item
                yield from item
        finally:
            abandoned.set()
            # Draining the queue unblocks the producer's last put.
            while not ready.empty():
                ready.get_nowait()

    def warm(self, view: View) -> None:
        """Fetches blocks into the cache in advance, so that they are still available if their node is lost."""
        for block in view.blocks[:1] if view.single_use else view.blocks:
            if self._cache_bytes < BLOCK_CACHE_BYTES // 2:
                # The first `take` spends seconds on imports, so it is done here and not in a step.
                self._load(block, view).chunks[0].batch.take([0])

    def warm_soon(self, view: View) -> None:
        """Runs `warm` on a background thread."""

        def warm() -> None:
            # The step that needs the block will raise the same error.
            with suppress(Exception):
                self.warm(view)

        run_on_reused_thread(warm)

    def close(self) -> None:
        """Waits for running fetches, since one that is still running when Ray shuts down corrupts the heap."""
        with self._lock:
            self._closed = True
            self._lock.wait_for(lambda: not self._fetches, _CLOSE_TIMEOUT_SECONDS)

    def _gathers(self, view: View, ranges: Iterator[range]) -> Iterator[list[Columns]]:
        starts = np.cumsum([view.first_row, *(block.rows for block in view.blocks)])
        count = 1
        while group := list(islice(ranges, count)):
            first, last = min(each.start for each in group), max(each.stop for each in group)
            around = view.order.rows_at(range(first, last))
            rows = np.concatenate([around[each.start - first : each.stop - first] for each in group])
            block_ids = np.unique(np.searchsorted(starts, rows, side="right") - 1)
            blocks = {starts[block_id]: self._load(view.blocks[block_id], view) for block_id in block_ids}
            gathered = gather(blocks, rows, list(map(len, group)))
            yield [converted(each, view.types) for each in gathered] if view.types else gathered
            size = sum(map(_approximate_bytes, gathered[0].values()))
            count = max(1, min(2 * count, _MAX_PER_GATHER, _GATHER_BYTES // max(1, size)))

    def _load(self, block: Block, view: View) -> LoadedBlock:
        with self._lock:
            if block.key in self._cache:
                self._cache.move_to_end(block.key)
                return self._cache[block.key]
        loaded, limit = (
            LoadedBlock(self._fetch(block)),
            _SINGLE_USE_CACHE_BYTES if view.single_use else BLOCK_CACHE_BYTES,
        )
        with self._lock:
            if self._cache.setdefault(block.key, loaded) is loaded:
                self._cache_bytes += loaded.nbytes
            while self._cache_bytes > limit and len(self._cache) > 1:
                self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes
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
            for key in self._cache.keys() - keys:
                self._cache_bytes -= self._cache.pop(key).nbytes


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
