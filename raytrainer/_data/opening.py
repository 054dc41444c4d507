"""Decides whether data is held or streamed, and opens it. A `Host` does the reading, here or on a cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from raytrainer._core.settings import Plan
from raytrainer._data.catalog import Catalog, RowCatalog
from raytrainer._data.feed import Block, Feed, IndexedFeed, LocalBlock, check_not_empty
from raytrainer._data.files import Listed, map_on_threads
from raytrainer._data.loader import HELD_BYTES
from raytrainer._data.order import Order
from raytrainer._data.paged import Ask, Page, PagedFeed
from raytrainer._data.reader import Reader, blocks_of
from raytrainer._data.shapes import shape_of_blocks, shape_of_catalog
from raytrainer._data.sources import RayDataset, Source, Tables
from raytrainer._data.steps import cut

T = TypeVar("T")

_PAGE_BYTES, _PAGES_IN_VIEW = 1 << 22, 4
_MOST_PAGE_ROWS, _MOST_ROWS_READ_ONE_BY_ONE = 1 << 14, 1 << 8


class Host(Protocol):
    @property
    def room(self) -> int:
        """The bytes that one data set may take if it is to be held whole."""

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]: ...

    def inspect(self, function: Callable[[Catalog, Plan], T], catalog: Catalog, plan: Plan) -> T: ...

    def put(self, table: pa.Table) -> Block: ...

    def read_whole(self, catalog: Catalog) -> list[Block]: ...

    def start_readers(self, catalog: Catalog) -> tuple[Ask, int]:
        """And how many of them there are."""


class ThisProcess:
    room = HELD_BYTES

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        return map_on_threads(function, items)

    def inspect(self, function: Callable[[Catalog, Plan], T], catalog: Catalog, plan: Plan) -> T:
        return function(catalog, plan)

    def put(self, table: pa.Table) -> Block:
        return LocalBlock(table)

    def read_whole(self, catalog: Catalog) -> list[Block]:
        return list(map(LocalBlock, blocks_of(catalog, range(catalog.rows))))

    def start_readers(self, catalog: Catalog) -> tuple[Ask, int]:
        reader = Reader(catalog)
        self._stack.callback(reader.close)
        if catalog.repeats:
            return lambda order, positions: Page(reader, order, positions), 1
        # Between steps: on the loader's thread it would share the random generators with a running step.
        return lambda order, positions: LocalBlock(reader.read(order, positions)), 1


class LocalLauncher:
    """Opens data without Ray."""

    def __init__(self, stack: ExitStack, plan: Plan) -> None:
        self._host, self._plan = ThisProcess(stack), plan

    def open_for_training(self, source: Source, idle: Callable[[], None]) -> Feed:
        assert not isinstance(source, RayDataset)
        return open_for_training(source, self._plan, self._host)

    def open_in_order(self, source: Source, label: str, idle: Callable[[], None]) -> IndexedFeed:
        assert not isinstance(source, RayDataset)
        return open_in_order(source, self._plan, self._host, label)


def open_for_training(source: Tables | Listed | Catalog, plan: Plan, host: Host) -> Feed:
    if isinstance(source, Tables):
        return _open_tables(source, plan, host)
    catalog = _surveyed(source, host, "training", plan)
    shape, size = host.inspect(shape_of_catalog, catalog, plan)
    room = 2 * HELD_BYTES if plan.shuffle and not catalog.streams_in_lanes else host.room
    if catalog.repeats and size <= room:
        return IndexedFeed(host.read_whole(catalog), plan, shape)
    ask, readers = host.start_readers(catalog)
    return PagedFeed(ask, plan, shape, _page_rows(catalog, size), _PAGES_IN_VIEW * readers)


def open_in_order(source: Tables | Listed | Catalog, plan: Plan, host: Host, label: str) -> IndexedFeed:
    """To validate. Each worker takes one run of rows, so it reads large data for itself."""
    if isinstance(source, Tables):
        return _open_tables(source, plan, host)
    catalog = _surveyed(source, host, label)
    shape, size = host.inspect(shape_of_catalog, catalog, plan)
    if size <= host.room or not catalog.repeats:
        return IndexedFeed(host.read_whole(catalog), plan, shape)
    reader, order = Reader(catalog), Order(catalog.rows)
    pages = [Page(reader, order, rows) for rows in cut(range(catalog.rows), _page_rows(catalog, size))]
    return IndexedFeed(pages, plan, shape, passing=True)


def _open_tables(source: Tables, plan: Plan, host: Host) -> IndexedFeed:
    shape = shape_of_blocks(list(map(LocalBlock, source.tables)), plan)
    return IndexedFeed(map(host.put, source.tables), plan, shape)


def _surveyed(source: Listed | Catalog, host: Host, label: str, plan: Plan | None = None) -> Catalog:
    catalog = source.survey(host.map) if isinstance(source, Listed) else source
    check_not_empty(catalog.rows, label, plan)
    return catalog


def _page_rows(catalog: Catalog, size: int) -> int:
    most = _MOST_ROWS_READ_ONE_BY_ONE if isinstance(catalog, RowCatalog) else _MOST_PAGE_ROWS
    return max(1, min(most, _PAGE_BYTES * catalog.rows // max(1, size)))
