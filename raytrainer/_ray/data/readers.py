"""Reads catalogs on a Ray cluster: through Ray Data what is read once, and by actors what streams.

It is the same code as without Ray, so neither order nor types depend on how Ray would have split the files.
Streaming needs actors, because an epoch's cursors must stay open from one window to the next.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import pyarrow as pa
import ray

from raytrainer._core.errors import DataError
from raytrainer._core.pickling import pickle_modules_by_name
from raytrainer._core.settings import Plan
from raytrainer._core.working_dir import adopt_import_paths, import_paths
from raytrainer._data.catalog import Catalog, RowCatalog
from raytrainer._data.feed import Block
from raytrainer._data.loader import HELD_BYTES
from raytrainer._data.order import Order
from raytrainer._data.paged import Ask
from raytrainer._data.reader import Reader, blocks_of
from raytrainer._ray import internals, runtime
from raytrainer._ray.data import feeds
from raytrainer._ray.data.feeds import RayBlock

T = TypeVar("T")

_SHARE_OF_STORE = 0.3
_MOST_READERS, _READS_WITHOUT_CPU = 16, 2
_READER_RESTARTS = 20


@dataclass(frozen=True)
class _Sent:
    """A catalog in the object store. It may hold the user's own classes."""

    ref: Any
    import_paths: list[str]

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        pickle_modules_by_name()
        try:
            return cls(ray.put(catalog), import_paths())
        except Exception as error:
            raise DataError(
                f"The data set can't be sent to the cluster: {str(error).partition(chr(10))[0]}. Open files and "
                "connections in __getitem__, not before."
            ) from None

    def open(self) -> Catalog:
        adopt_import_paths(self.import_paths)
        try:
            return ray.get(self.ref)
        except ray.exceptions.RaySystemError as error:
            raise DataError(
                f"The node {ray.util.get_node_ip_address()} can't open the data set: {error.client_exc}. "
                "Its code and its files must be at the same paths on every node."
            ) from None


class _ReaderActor:
    """It starts empty, so that Ray can restart it anywhere."""

    _reader: Reader | None = None

    def read(self, sent: _Sent, order: Order, positions: range) -> pa.Table:
        self._reader = self._reader or Reader(sent.open())
        return self._reader.read(order, positions)


_OPTIONS: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": _READER_RESTARTS}
_RemoteReader: Any = ray.remote(**_OPTIONS)(_ReaderActor)


class _Readers:
    """They take turns. They reserve no CPU, so that they never wait for one."""

    def __init__(self, catalog: Catalog, node_ids: Sequence[str]) -> None:
        self._sent = _Sent.of(catalog)
        self._actors = [_RemoteReader.options(**runtime.preferring(node)).remote() for node in node_ids]
        self._turns = itertools.cycle(self._actors)
        self._unanswered: list[Any] = []

    def ask(self, order: Order, positions: range) -> Block:
        ref = next(self._turns).read.remote(self._sent, order, positions)
        refs = [*self._unanswered, ref]
        self._unanswered = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1]
        return RayBlock(ref, len(positions))

    def close(self) -> None:
        for ref in self._unanswered:  # or Ray would announce that it retries them
            ray.cancel(ref)
        for actor in self._actors:
            ray.kill(actor)


class RayHost:
    def __init__(self, stack: ExitStack, idle: Callable[[], None], cores: int | None) -> None:
        """`cores` are the real ones, where Ray's CPUs are only logical."""
        self._stack, self._idle = stack, idle
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._nodes = [node for node in nodes if node["Resources"].get("CPU")] or nodes
        cpus = internals.held_by_this_process().get("CPU") or cores or ray.cluster_resources().get("CPU", 1)
        self._cpus = max(1, int(cpus))

    @property
    def room(self) -> int:
        store = min(node["Resources"].get("object_store_memory", 0) for node in self._nodes)
        return min(HELD_BYTES, int(_SHARE_OF_STORE * store))

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        return feeds.run_remotely([partial(function, item) for item in items], self._idle, self._cpus)

    def inspect(self, function: Callable[[Catalog, Plan], T], catalog: Catalog, plan: Plan) -> T:
        sent = _Sent.of(catalog)
        return feeds.run_remotely([partial(_inspect, function, sent, plan)], self._idle)[0]

    def put(self, table: pa.Table) -> Block:
        return RayBlock(ray.put(table), table.num_rows)  # these rows start in the driver, and live as long

    def read_whole(self, catalog: Catalog) -> list[Block]:
        dataset = as_dataset(catalog)
        with feeds.quiet_ray_data():
            return feeds.blocks_of(dataset, self._idle)

    def start_readers(self, catalog: Catalog) -> tuple[Ask, int]:
        """On the nodes that have the most CPUs. Lanes need one reader, since a window mixes them all."""
        count = min(_MOST_READERS, max(1, self._cpus // 2)) if isinstance(catalog, RowCatalog) else 1
        nodes = sorted(self._nodes, key=lambda node: -node["Resources"].get("CPU", 0))
        readers = _Readers(catalog, [nodes[turn % len(nodes)]["NodeID"] for turn in range(count)])
        self._stack.callback(readers.close)
        return readers.ask, count


def _inspect(function: Callable[[Catalog, Plan], T], sent: _Sent, plan: Plan) -> T:
    return function(sent.open(), plan)


def _read(sent: _Sent, rows: range) -> Iterator[pa.Table]:
    return blocks_of(sent.open(), rows)


def as_dataset(catalog: Catalog) -> Any:
    import ray.data  # only now: it takes seconds
    from ray.data.block import BlockMetadata

    sent, cuts = _Sent.of(catalog), catalog.cuts()
    size, row_bytes = catalog.size, catalog.size / catalog.rows

    class Rows(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> int | None:
            return size or None

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
            return [ray.data.ReadTask(partial(_read, sent, rows), described(rows)) for rows in cuts]

    def described(rows: range) -> BlockMetadata:
        return BlockMetadata(
            num_rows=len(rows), size_bytes=int(len(rows) * row_bytes), input_files=None, exec_stats=None
        )

    # Inside a Tune trial every CPU may be held by trials that wait for their data.
    cpus = 0 if internals.held_by_this_process().get("CPU") else 1
    return ray.data.read_datasource(
        Rows(), override_num_blocks=len(cuts), num_cpus=cpus, concurrency=None if cpus else _READS_WITHOUT_CPU
    )
