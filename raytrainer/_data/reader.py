"""Reads any stretch of an epoch from a catalog, holding no more than two windows."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data.catalog import Catalog, RowCatalog
from raytrainer._data.order import Order

_BLOCK_BYTES = 1 << 25
_THREADS = 8


def joined(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except pa.ArrowTypeError as error:
        raise DataError(f"A column changes its type from row to row: {error}. Give it one type.") from None


class Cursor:
    """It goes on from where it stopped, and seeks only when it must."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._at = catalog, -1
        self._tables: Iterator[pa.Table] = iter(())
        self._rest: pa.Table | None = None

    def read(self, rows: range) -> Iterator[pa.Table]:
        if self._at != rows.start:
            self._tables, self._rest = self._catalog.tables(int(rows.start)), None
        self._at, left = -1, len(rows)  # it has no place if reading fails
        while left:
            table = self._rest or next(self._tables)
            self._rest = table.slice(left) if len(table) > left else None
            yield (taken := table.slice(0, left))
            left -= len(taken)
        self._at = rows.stop


def blocks_of(catalog: Catalog, rows: range) -> Iterator[pa.Table]:
    """In the data's own order."""
    tables, size = list[pa.Table](), 0
    for table in Cursor(catalog).read(rows):
        tables.append(table)
        if (size := size + table.nbytes) >= _BLOCK_BYTES:
            yield joined(tables)
            tables, size = [], 0
    if tables:
        yield joined(tables)


class _Window:
    def __init__(self, lanes: list[list[range]], tables: list[pa.Table]) -> None:
        runs = [run for lane in lanes for run in lane]
        starts, sizes = np.array([run.start for run in runs]), np.array([len(run) for run in runs])
        by_start = np.argsort(starts)
        self._starts, self._places = starts[by_start], (np.cumsum(sizes) - sizes)[by_start]
        self._table = joined(tables)

    def take(self, rows: np.ndarray) -> pa.Table:
        runs = np.searchsorted(self._starts, rows, side="right") - 1
        return self._table.take(self._places[runs] + rows - self._starts[runs])


class Reader:
    """It is quickest when asked in the epoch's order, and right in any."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._in_order, self._cursors = Cursor(catalog), [Cursor(catalog) for _ in range(catalog.lanes)]
        self._windows: dict[tuple[Order, int], Future[_Window]] = {}
        self._ahead, self._lanes = ThreadPoolExecutor(1), ThreadPoolExecutor(_THREADS)

    def __reduce__(self) -> tuple[type["Reader"], tuple[Catalog]]:
        return Reader, (self._catalog,)

    def read(self, order: Order, positions: range) -> pa.Table:
        with self._lock:
            if isinstance(self._catalog, RowCatalog):
                return self._catalog.take(order.rows_at(positions), order.seed, order.epoch)
            if order.is_the_datas_own:
                return joined(list(self._in_order.read(positions)))
            tables = []
            for number in order.windows_at(positions):
                start, stop = number * order.window, (number + 1) * order.window
                rows = order.rows_at(range(max(start, positions.start), min(stop, positions.stop)))
                tables.append(self._window(order, number).take(rows))
            return joined(tables)

    def close(self) -> None:
        for pool in (self._ahead, self._lanes):
            pool.shutdown(wait=False, cancel_futures=True)

    def _window(self, order: Order, number: int) -> _Window:
        is_last = (number + 1) * order.window >= order.rows
        wanted = [
            (order, number),
            (replace(order, epoch=order.epoch + 1), 0) if is_last else (order, number + 1),
        ]
        for key in self._windows.keys() - set(wanted):
            self._windows.pop(key).cancel()
        for key in wanted:
            if key not in self._windows:
                self._windows[key] = self._ahead.submit(self._load, *key)
        return self._windows[order, number].result()

    def _load(self, order: Order, number: int) -> _Window:
        def read(cursor: Cursor, runs: list[range]) -> list[pa.Table]:
            return [table for run in runs for table in cursor.read(run)]

        lanes = order.runs_in(number)
        return _Window(
            lanes, [table for each in self._lanes.map(read, self._cursors, lanes) for table in each]
        )
