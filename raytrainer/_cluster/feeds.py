"""Ray Data reads and transforms, and workers fetch its blocks. No rows pass through the driver."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import ObjectLostError, RayTaskError

from raytrainer._cluster import ray_internals
from raytrainer._data.feed import Block, Feed, IndexedFeed, LocalBlock, View, check_not_empty
from raytrainer._data.fingerprint import fingerprint
from raytrainer._data.sources import ParquetFiles, RayDataset, Source, Tables
from raytrainer._data.stream import LEADING_ROWS, StreamedFeed
from raytrainer._driver.background import in_background
from raytrainer._errors import DataError, Error, WorkersLostError, users_traceback
from raytrainer._settings import Plan

T = TypeVar("T")


@dataclass(frozen=True)
class RayBlock:
    ref: Any
    rows: int

    @property
    def key(self) -> str:
        return self.ref.hex()

    def load(self) -> pa.Table:
        try:
            with _blaming_the_pipeline():
                block = ray.get(self.ref)
        except ObjectLostError as error:
            raise DataError(
                f"A block of the data was lost, and Ray can't rebuild it ({type(error).__name__}). "
                "Run the same command again to go on from the last checkpoint."
            ) from None
        if isinstance(block, pa.Table):
            return block
        from ray.data.block import BlockAccessor

        return BlockAccessor.for_block(block).to_arrow()


def streams(source: Source) -> bool:
    if not isinstance(source, RayDataset):
        return False
    from ray.data.dataset import MaterializedDataset

    return not isinstance(source.dataset, MaterializedDataset)


def open_training_feed(source: Source, plan: Plan, idle: Callable[[], None]) -> Feed:
    if isinstance(source, RayDataset) and streams(source):
        return StreamedFeed(partial(_Execution, source.dataset), plan, partial(_describe_head, idle=idle))
    feed = read_once(source, plan, idle)
    check_not_empty(feed.rows, "training", plan)
    return feed


def read_once(source: Source, plan: Plan, idle: Callable[[], None]) -> IndexedFeed:
    if isinstance(source, Tables):  # these rows start in the driver, and live as long as it does
        blocks: list[Block] = [RayBlock(ray.put(table), table.num_rows) for table in source.tables]
        return IndexedFeed(blocks, plan, fingerprint([LocalBlock(table) for table in source.tables]))
    if isinstance(source, ParquetFiles):
        from raytrainer._cluster.parquet import as_dataset

        source = RayDataset(as_dataset(source.pieces))
    execution = _Execution(source.dataset)
    try:
        blocks = _await(in_background(lambda: list(execution)), idle)
    finally:
        execution.cancel()
    return IndexedFeed(blocks, plan, _fingerprint_remotely(blocks, None, idle))


def in_order(dataset: Any) -> Any:
    """A copy that runs quietly and keeps its rows' order. The user's own context stays as it is."""
    dataset = ray_internals.isolated_copy(dataset)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


class _Execution:
    def __init__(self, dataset: Any) -> None:
        self._dataset = in_order(dataset)
        self._stop: Callable[[], None] = lambda: None
        self._cancelled = False

    def __iter__(self) -> Iterator[Block]:
        with _blaming_the_pipeline():
            bundles, self._stop = ray_internals.execute(self._dataset)
            if self._cancelled:
                return self._stop()
            for bundle in bundles:
                for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
                    yield RayBlock(ref, metadata.num_rows)

    def cancel(self) -> None:
        self._cancelled = True
        self._stop()


def _describe_head(head: View, idle: Callable[[], None]) -> dict[str, Any]:
    return _fingerprint_remotely(head.blocks, LEADING_ROWS, idle)


def _fingerprint_remotely(
    blocks: Sequence[Block], rows: int | None, idle: Callable[[], None]
) -> dict[str, Any]:
    ref = _remote_fingerprint.remote([block for block in blocks if block.rows], rows)
    with _blaming_the_pipeline():
        return _await(in_background(lambda: ray.get(ref)), idle)


_remote_fingerprint = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(fingerprint)


def _await(future: Future[T], idle: Callable[[], None]) -> T:
    while not wait([future], timeout=0.05).done:
        idle()
    return future.result()


@contextmanager
def _blaming_the_pipeline() -> Iterator[None]:
    try:
        yield
    except (Error, WorkersLostError, ObjectLostError):
        raise
    except Exception as error:
        raise _as_data_error(error) from None


def _as_data_error(error: Exception) -> DataError:
    cause = getattr(error, "cause", None)
    if isinstance(cause, DataError):
        return DataError(*cause.args)
    text = (
        re.sub(r"\x1b\[\d+m", "", str(error)) if isinstance(error, RayTaskError) else users_traceback(error)
    )
    # Ray Data wraps the user's exception in one of its own, which adds nothing.
    first = re.split(r"\n+The above exception was the direct cause", text)[0]
    frames = re.split(r"\n(?=  File )", first)
    own = [frame for frame in frames[1:-1] if not re.match(r'  File "[^"]*\bray/', frame)]
    return DataError("The data pipeline raised:\n\n" + "\n".join([*own, frames[-1]]).rstrip())


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Its progress and its copy of every error still reach its own log file."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    consoles = [h for h in logging.getLogger("ray.data").handlers if h.name == "console"]
    for handler in consoles:
        handler.addFilter(drop)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(drop)
