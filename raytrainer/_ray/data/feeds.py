"""Ray Data reads and transforms, and workers fetch its blocks. No rows pass through the driver."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar
from weakref import WeakSet

import pyarrow as pa
import ray
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

from raytrainer._core.background import in_background
from raytrainer._core.errors import DataError, Error, WorkersLostError, users_traceback
from raytrainer._core.settings import Plan
from raytrainer._data.feed import Block, Feed, IndexedFeed, check_not_empty
from raytrainer._data.shapes import describe_stretch, shape_of_blocks
from raytrainer._data.sources import RayDataset, Source
from raytrainer._data.stream import StreamedFeed
from raytrainer._ray import internals

T = TypeVar("T")

_TICK_SECONDS, _PATIENCE_SECONDS = 0.05, 20
_RESTARTS = 3


@dataclass(frozen=True)
class RayBlock:
    ref: Any
    rows: int

    @property
    def key(self) -> str:
        return self.ref.hex()

    def load(self) -> pa.Table:
        with _as_data_errors():
            block = ray.get(self.ref)
        if isinstance(block, pa.Table):
            return block
        from ray.data.block import BlockAccessor

        return BlockAccessor.for_block(block).to_arrow()


def streams(source: Source) -> bool:
    if not isinstance(source, RayDataset):
        return False
    from ray.data.dataset import MaterializedDataset

    return not isinstance(source.dataset, MaterializedDataset)


def open_dataset(dataset: Any, plan: Plan, idle: Callable[[], None], stack: ExitStack) -> Feed:
    if streams(RayDataset(dataset)):
        return StreamedFeed(stack.enter_context(_executions(dataset)), plan, _describe_remotely)
    feed = read_once(dataset, plan, idle)
    check_not_empty(feed.rows, "training", plan)
    return feed


def read_once(dataset: Any, plan: Plan, idle: Callable[[], None]) -> IndexedFeed:
    blocks = blocks_of(dataset, idle)
    return IndexedFeed(blocks, plan, run_remotely([partial(shape_of_blocks, blocks, plan)], idle)[0])


def blocks_of(dataset: Any, idle: Callable[[], None]) -> list[Block]:
    execution = _Execution(dataset)
    try:
        return _await(in_background(execution.whole), idle)
    finally:
        execution.close()


def in_order(dataset: Any) -> Any:
    """A copy that runs quietly and keeps its rows' order. The user's own context stays as it is."""
    dataset = internals.isolated_copy(dataset)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


class _Execution:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._stop: Callable[[float], None] = lambda _: None
        self._cancelled = False
        self._starting = threading.Lock()

    def __iter__(self) -> Iterator[Block]:
        """It starts over only until its first block is out, since the rows may then come in another order."""

        def begin() -> Iterator[Block]:
            blocks = self._run()
            return chain(list(islice(blocks, 1)), blocks)

        with _as_data_errors():
            yield from self._outliving_actors(begin)

    def whole(self) -> list[Block]:
        with _as_data_errors():
            return self._outliving_actors(lambda: list(self._run()))

    def cancel(self) -> None:
        self._cancelled = True
        self._stop(0)

    def close(self) -> None:
        """Cancel, and wait for its threads: one that is inside Ray when that shuts down corrupts the heap."""
        self._cancelled = True
        if self._starting.acquire(timeout=_PATIENCE_SECONDS):
            self._starting.release()
        self._stop(_PATIENCE_SECONDS)

    def _outliving_actors(self, attempt: Callable[[], T]) -> T:
        """Ray never restarts the actors with which `read_parquet` lists files.

        Ray Data's `retried_map_errors` is no remedy: a listing that is retried that way repeats files.
        """
        for _ in range(_RESTARTS):
            try:
                return attempt()
            except RayActorError as error:
                if error.actor_init_failed:
                    raise
            self._stop(_PATIENCE_SECONDS)
        return attempt()

    def _run(self) -> Iterator[Block]:
        with self._starting:
            if self._cancelled:
                return None
            dataset = in_order(self._dataset)
            bundles, self._stop = internals.execute(dataset)
        if self._cancelled:
            return self._stop(0)
        for bundle in bundles:
            for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
                if metadata.num_rows:
                    yield RayBlock(ref, metadata.num_rows)


@contextmanager
def _executions(dataset: Any) -> Iterator[Callable[[], _Execution]]:
    """Yields their maker. A running job only cancels them, and the waiting is left to its end."""
    alive = WeakSet[_Execution]()

    def execute() -> _Execution:
        alive.add(execution := _Execution(dataset))
        return execution

    try:
        yield execute
    finally:
        for execution in list(alive):
            execution.close()


def _describe_remotely(
    blocks: Sequence[Block], skip: int, rows: int, idle: Callable[[], None]
) -> tuple[dict[str, Any], int]:
    return run_remotely([partial(describe_stretch, blocks, skip, rows)], idle)[0]


def run_remotely(calls: Sequence[Callable[[], T]], idle: Callable[[], None], at_once: int = 1) -> list[T]:
    """In tasks that reserve no CPU, since the workers may hold them all."""
    refs: list[Any] = []
    running: list[Any] = []
    while len(refs) < len(calls) or running:
        with _as_data_errors():  # not `idle`: what that raises is the driver's own
            while len(refs) < len(calls) and len(running) < at_once:
                refs.append(_call.remote(calls[len(refs)]))
                running.append(refs[-1])
            done, running = ray.wait(running, timeout=_TICK_SECONDS)
            ray.get(done)  # so that the first error ends it
        idle()
    with _as_data_errors():
        return ray.get(refs)


@ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
def _call(call: Callable[[], Any]) -> Any:
    return call()


def _await(future: Future[T], idle: Callable[[], None]) -> T:
    while not wait([future], timeout=_TICK_SECONDS).done:
        idle()
    return future.result()


@contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:  # first: it also passes for its cause, but prints Ray's traceback
        raise _as_data_error(error) from None
    except (Error, WorkersLostError):
        raise
    except Exception as error:
        raise _as_data_error(error) from None


def _as_data_error(error: Exception) -> DataError:
    cause = getattr(error, "cause", None)
    if isinstance(cause, DataError):
        return DataError(*cause.args)
    if lost := next((each for each in (cause, error) if isinstance(each, ObjectLostError)), None):
        return DataError(
            f"A block of the data was lost, and Ray can't rebuild it ({type(lost).__name__}). "
            "Run the same command again to go on from the last checkpoint."
        )
    if isinstance(error, RayActorError) and not isinstance(error, RayTaskError):
        return DataError(
            "A process that reads the data keeps dying. If it ran out of memory, lower Plan.shuffle_window. "
            "The same command goes on from the last checkpoint."
        )
    text = (
        re.sub(r"\x1b\[\d+m", "", str(error)) if isinstance(error, RayTaskError) else users_traceback(error)
    )
    # Ray Data wraps the user's exception in one of its own, which adds nothing.
    first = re.split(r"\n+The above exception was the direct cause", text)[0]
    frames = re.split(r"\n(?=  File )", first)
    own = [frame for frame in frames[1:-1] if not re.match(r'  File "[^"]*\bray/', frame)]
    message = "The data pipeline raised:\n\n" + "\n".join([*own, frames[-1]]).rstrip()
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        message += "\n\nAn actor that it calls was lost. The same command goes on from the last checkpoint."
    return DataError(message)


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
