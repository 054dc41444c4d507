"""A lazy data set: it runs again each epoch, and only a bounded stretch of it is held."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import xxhash

from raytrainer._core.settings import Plan
from raytrainer._data.feed import Block, View, check_not_empty, last_position
from raytrainer._data.order import Order, window_for
from raytrainer._data.training_schema import without_notes

_LEADING_ROWS = 256  # a stream is known by its columns and this many rows
_WITNESS_ROWS = 16

Describe = Callable[[Sequence[Block], int, int, Callable[[], None]], tuple[dict[str, Any], int]]
"""Runs `describe_stretch` where the blocks are, and idles meanwhile."""


class Pipeline(Protocol):
    """One execution of a lazy data set."""

    def __iter__(self) -> Iterator[Block]: ...

    def cancel(self) -> None: ...


class _Pass:
    """Pulls one execution's blocks on a thread of its own, no further than they are wanted."""

    def __init__(self, pipeline: Pipeline, wanted: int) -> None:
        self.blocks: deque[Block] = deque()
        self.first_row = self.seen = 0
        self.ended = False
        self.changed = threading.Condition()
        self._pipeline, self._wanted = pipeline, wanted
        self._error: Exception | None = None
        self._cancelled = False
        self._thread = threading.Thread(target=self._pull, name="raytrainer-data", daemon=True)
        self._thread.start()

    def wait_for(self, rows: int, ahead: int, idle: Callable[[], None]) -> None:
        with self.changed:
            self._wanted = max(self._wanted, rows + ahead)
            self.changed.notify_all()
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: self.ended or self.seen >= rows, timeout=0.05):
                    return
            if self._error:
                raise self._error
            idle()

    def leading(self, rows: int, idle: Callable[[], None]) -> tuple[Block, ...]:
        self.wait_for(rows, 0, idle)
        with self.changed:
            return _holding(range(rows), self.blocks, self.first_row)[0]

    def forget_before(self, row: int) -> None:
        while self.blocks and self.first_row + self.blocks[0].rows <= row:
            self.first_row += self.blocks.popleft().rows

    def cancel(self) -> None:
        with self.changed:
            self._cancelled = True
            self.changed.notify_all()
        self._pipeline.cancel()

    def _pull(self) -> None:
        try:
            for block in self._pipeline:
                with self.changed:
                    if block.rows:
                        self.blocks.append(block)
                        self.seen += block.rows
                    self.changed.notify_all()
                    self.changed.wait_for(lambda: self._cancelled or self.seen < self._wanted)
                    if self._cancelled:
                        return
        except Exception as error:
            self._error = error
        else:
            with self.changed:
                self.ended = True
                self.changed.notify_all()


class StreamedFeed:
    rows = None

    def __init__(self, execute: Callable[[], Pipeline], plan: Plan, describe: Describe) -> None:
        self._execute, self._plan, self._describe = execute, plan, describe
        self.window = 1
        self._unclaimed: _Pass | None = _Pass(execute(), _LEADING_ROWS)
        """Started early, since an execution takes seconds to start. It serves whichever epoch comes next."""
        self._current: _Pass | None = None
        self._previous: _Pass | None = None
        """The end of the last epoch, while a short rollback could still return to it."""
        self._epoch = -1
        self._head: View | None = None
        self._known_by: dict[str, Any] = {}

    def head(self, idle: Callable[[], None]) -> View:
        if self._head is None:
            assert self._unclaimed, "the head is read before the first epoch"
            first = self._unclaimed
            blocks = first.leading(max(_LEADING_ROWS, self._plan.batch_size), idle)
            rows = sum(block.rows for block in blocks)
            check_not_empty(rows, "training", self._plan)
            self._known_by, row_bytes = self._describe(blocks, 0, _LEADING_ROWS, idle)
            self._head, self.window = (
                View(Order(rows), blocks, rows),
                window_for(self._plan, row_bytes),
            )
            first.wait_for(0, self._ahead, idle)
        return self._head

    def fingerprint(self, idle: Callable[[], None]) -> dict[str, Any]:
        self.head(idle)
        return {"read": "every epoch", **self._known_by}

    def witness(self, position: int, idle: Callable[[], None]) -> str | None:
        assert self._current, "there has been no view"
        with self._current.changed:
            blocks, first_row = list(self._current.blocks), self._current.first_row
        start = max(0, position - _WITNESS_ROWS)
        found, _ = self._describe(blocks, start - first_row, position - start, idle)
        return xxhash.xxh3_64_hexdigest(json.dumps(without_notes(found)).encode())

    def begins_alike(self, idle: Callable[[], None]) -> bool:
        assert self._current, "there has been no view"
        blocks = self._current.leading(max(_LEADING_ROWS, self._plan.batch_size), idle)
        found, _ = self._describe(blocks, 0, _LEADING_ROWS, idle)
        return without_notes(found) == without_notes(self._known_by)

    def view(self, epoch: int, position: int, idle: Callable[[], None]) -> View:
        self.head(idle)
        plan, batch = self._plan, self._plan.batch_size
        current = self._pass_for(epoch, max(0, min(self._window_start(position), position - _WITNESS_ROWS)))
        # A step's windows must be whole, and a further batch must be in sight to tell that it isn't the last.
        needed = self._window_start(position + batch - 1) + self._mixed + batch
        floor = self._window_start(position - self._ahead)  # what a short rollback would return to
        if floor > 0:
            self._previous = None
        while True:  # in stages, so that a resume deep into the epoch doesn't hold all the rows before it
            stage = min(needed, current.seen + self._ahead)
            current.wait_for(stage, self._ahead, idle)
            with current.changed:
                current.forget_before(floor)
                seen, ended, blocks, first_row = (
                    current.seen,
                    current.ended,
                    tuple(current.blocks),
                    current.first_row,
                )
            if ended or seen >= needed:
                break
        if ended:
            check_not_empty(seen, "training", plan)
            stop = last_position(seen, position, plan)
            if self._unclaimed is None and (plan.epochs is None or epoch + 1 < plan.epochs):
                self._unclaimed = _Pass(self._execute(), self._ahead)
        else:
            stop = position + (min(self._window_start(seen), seen - batch) - position) // batch * batch
        wanted = range(self._window_start(position), min(seen, self._window_start(stop - 1) + self._mixed))
        blocks, first_row = _holding(wanted, blocks, first_row)
        return View(Order.of(plan, epoch, seen, self.window), blocks, stop, ended, first_row)

    def close(self) -> None:
        for each in filter(None, [self._current, self._unclaimed]):
            each.cancel()

    @property
    def _mixed(self) -> int:
        return self.window if self._plan.shuffle else 1

    @property
    def _ahead(self) -> int:
        return self.window + 2 * self._plan.batch_size + _WITNESS_ROWS

    def _window_start(self, position: int) -> int:
        return position - position % self._mixed

    def _pass_for(self, epoch: int, row: int) -> _Pass:
        if self._previous and epoch == self._epoch - 1 and row >= self._previous.first_row:
            if self._unclaimed:
                self._unclaimed.cancel()
            self._unclaimed, self._current, self._previous = self._current, self._previous, None
            self._epoch = epoch
        if self._current is None or epoch != self._epoch or row < self._current.first_row:
            self._previous = (
                self._current if epoch == self._epoch + 1 and self._current and self._current.ended else None
            )
            if self._current:
                self._current.cancel()
            self._current = self._unclaimed or _Pass(self._execute(), self._ahead)
            self._epoch, self._unclaimed = epoch, None
        return self._current


def _holding(rows: range, blocks: Sequence[Block], first_row: int) -> tuple[tuple[Block, ...], int]:
    """Only the blocks that have some of these rows, so that workers hold no others."""
    placed = zip(accumulate((block.rows for block in blocks), initial=first_row), blocks, strict=False)
    kept = [
        (start, block) for start, block in placed if start < rows.stop and rows.start < start + block.rows
    ]
    return tuple(block for _, block in kept), kept[0][0] if kept else first_row
