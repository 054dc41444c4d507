"""Reads files and map-style data sets on a Ray cluster: with Ray Data if they are read once, and else on actors.

Both run the same readers as a run without Ray, so neither order nor types depend on how Ray would split the
files. Streaming needs actors because the files must stay open from one shuffle window to the next.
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
from raytrainer._data.dataset import RandomAccessDataset, SeekableDataset
from raytrainer._data.feed import Block
from raytrainer._data.loader import BLOCK_CACHE_BYTES
from raytrainer._data.order import Order
from raytrainer._data.paged import RequestPage
from raytrainer._data.reader import Reader, blocks_of
from raytrainer._ray import internals, runtime
from raytrainer._ray.data import feeds
from raytrainer._ray.data.feeds import RayBlock

T = TypeVar("T")

_SHARE_OF_STORE = 0.3
_MAX_READERS, _READS_WITHOUT_CPU = 16, 2
_READER_RESTARTS = 20


@dataclass(frozen=True)
class _DatasetRef:
    """A data set in the object store, with the import paths that are needed to unpickle the user's classes."""

    ref: Any
    import_paths: list[str]

    @classmethod
    def of(cls, dataset: SeekableDataset) -> Self:
        pickle_modules_by_name()
        try:
            return cls(ray.put(dataset), import_paths())
        except Exception as error:
            raise DataError(
                f"The data set can't be sent to the cluster: {str(error).partition(chr(10))[0]}. Open files and "
                "connections in __getitem__, not before."
            ) from None

    def open(self) -> SeekableDataset:
        adopt_import_paths(self.import_paths)
        try:
            return ray.get(self.ref)
        except ray.exceptions.RaySystemError as error:
            raise DataError(
                f"The node {ray.util.get_node_ip_address()} can't open the data set: {error.client_exc}. "
                "Its code and its files must be at the same paths on every node."
            ) from None


class _ReaderActor:
    """An actor that reads pages. It opens the data set on first use, so that Ray can restart it on any node."""

    _reader: Reader | None = None

    def read(self, dataset_ref: _DatasetRef, order: Order, positions: range) -> pa.Table:
        self._reader = self._reader or Reader(dataset_ref.open())
        return self._reader.read(order, positions)


_OPTIONS: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": _READER_RESTARTS}
_RemoteReader: Any = ray.remote(**_OPTIONS)(_ReaderActor)


class _ReaderPool:
    """Reader actors that serve requests in turn. They reserve no CPU, so they never wait for one."""

    def __init__(self, dataset: SeekableDataset, node_ids: Sequence[str]) -> None:
        self._dataset_ref = _DatasetRef.of(dataset)
        self._actors = [_RemoteReader.options(**runtime.preferring(node)).remote() for node in node_ids]
        self._turns = itertools.cycle(self._actors)
        self._pending: list[Any] = []

    def request(self, order: Order, positions: range) -> Block:
        ref = next(self._turns).read.remote(self._dataset_ref, order, positions)
        refs = [*self._pending, ref]
        self._pending = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1]
        return RayBlock(ref, len(positions))

    def close(self) -> None:
        # Cancel first, or Ray would log that it is retrying these reads.
        for ref in self._pending:
            ray.cancel(ref)
        for actor in self._actors:
            ray.kill(actor)


class RayHost:
    """Reads data with Ray tasks and actors, and keeps it in the object store. It implements `opening.Host`."""

    def __init__(self, stack: ExitStack, idle: Callable[[], None], cores: int | None) -> None:
        """`cores` is the machine's real core count, for a cluster whose CPU resources are only logical."""
        self._stack, self._idle = stack, idle
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._nodes = [node for node in nodes if node["Resources"].get("CPU")] or nodes
        cpus = internals.held_by_this_process().get("CPU") or cores or ray.cluster_resources().get("CPU", 1)
        self._cpus = max(1, int(cpus))

    @property
    def max_loaded_bytes(self) -> int:
        store = min(node["Resources"].get("object_store_memory", 0) for node in self._nodes)
        return min(BLOCK_CACHE_BYTES, int(_SHARE_OF_STORE * store))

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        return feeds.run_remotely([partial(function, item) for item in items], self._idle, self._cpus)

    def inspect(
        self, function: Callable[[SeekableDataset, Plan], T], dataset: SeekableDataset, plan: Plan
    ) -> T:
        dataset_ref = _DatasetRef.of(dataset)
        return feeds.run_remotely([partial(_inspect, function, dataset_ref, plan)], self._idle)[0]

    def put(self, table: pa.Table) -> Block:
        # These rows come from the driver, so it is safe for the driver to own them.
        return RayBlock(ray.put(table), table.num_rows)

    def read_whole(self, dataset: SeekableDataset) -> list[Block]:
        ray_dataset = as_ray_dataset(dataset)
        with feeds.quiet_ray_data():
            return feeds.blocks_of(ray_dataset, self._idle)

    def start_readers(self, dataset: SeekableDataset) -> tuple[RequestPage, int]:
        """Starts readers on the nodes with the most CPUs. Tabular files get one, since each window needs all lanes."""
        count = min(_MAX_READERS, max(1, self._cpus // 2)) if isinstance(dataset, RandomAccessDataset) else 1
        nodes = sorted(self._nodes, key=lambda node: -node["Resources"].get("CPU", 0))
        readers = _ReaderPool(dataset, [nodes[turn % len(nodes)]["NodeID"] for turn in range(count)])
        self._stack.callback(readers.close)
        return readers.request, count


def _inspect(function: Callable[[SeekableDataset, Plan], T], dataset_ref: _DatasetRef, plan: Plan) -> T:
    return function(dataset_ref.open(), plan)


def _read(dataset_ref: _DatasetRef, rows: range) -> Iterator[pa.Table]:
    return blocks_of(dataset_ref.open(), rows)


def as_ray_dataset(dataset: SeekableDataset) -> Any:
    """Wraps a data set as a lazy `ray.data.Dataset`, with one read task for each of its read ranges."""
    # Importing Ray Data takes seconds, so it waits until it is needed.
    import ray.data
    from ray.data.block import BlockMetadata

    dataset_ref, ranges = _DatasetRef.of(dataset), dataset.read_ranges()
    size, row_bytes = dataset.size, dataset.size / dataset.rows

    class Rows(ray.data.Datasource):
        """A Ray Data source that reads the data set's ranges."""

        def estimate_inmemory_data_size(self) -> int | None:
            return size or None

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
            return [
                ray.data.ReadTask(partial(_read, dataset_ref, rows), metadata_of(rows)) for rows in ranges
            ]

    def metadata_of(rows: range) -> BlockMetadata:
        return BlockMetadata(
            num_rows=len(rows), size_bytes=int(len(rows) * row_bytes), input_files=None, exec_stats=None
        )

    # Inside a Tune trial every CPU may be held by trials that wait for their data.
    cpus = 0 if internals.held_by_this_process().get("CPU") else 1
    return ray.data.read_datasource(
        Rows(),
        override_num_blocks=len(ranges),
        num_cpus=cpus,
        concurrency=None if cpus else _READS_WITHOUT_CPU,
    )
