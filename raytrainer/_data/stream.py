"""A lazy data set: it runs again each epoch, and only a bounded stretch of it is held."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from raytrainer._data.feed import Block, View, check_not_empty, last_position
from raytrainer._data.order import Order
from raytrainer._settings import Plan

LEADING_ROWS = 256
"""A stream is known by its schema and this many rows."""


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

    def __init__(
        self, execute: Callable[[], Pipeline], plan: Plan, describe: Callable[[View], dict[str, Any]]
    ) -> None:
        self._execute, self._plan, self._describe = execute, plan, describe
        self._window = plan.shuffle_window if plan.shuffle else 1
        self._ahead = plan.shuffle_window + 2 * plan.batch_size
        self._unclaimed: _Pass | None = _Pass(execute(), self._ahead)
        """Started early, since an execution takes seconds to start. It serves whichever epoch comes next."""
        self._current: _Pass | None = None
        self._epoch = -1
        self._head: View | None = None

    def head(self, idle: Callable[[], None]) -> View:
        if self._head is None:
            assert self._unclaimed, "the head is read before the first epoch"
            first, wanted = self._unclaimed, max(LEADING_ROWS, self._plan.batch_size)
            first.wait_for(wanted, 0, idle)
            with first.changed:
                blocks, rows = [], 0
                for block in first.blocks:
                    if rows < wanted:
                        blocks.append(block)
                        rows += block.rows
            check_not_empty(rows, "training", self._plan)
            self._head = View(Order(rows), tuple(blocks), rows)
        return self._head

    def fingerprint(self, idle: Callable[[], None]) -> dict[str, Any]:
        return {"read": "every epoch", **self._describe(self.head(idle))}

    def view(self, epoch: int, position: int, idle: Callable[[], None]) -> View:
        plan, batch = self._plan, self._plan.batch_size
        current = self._pass_for(epoch, self._window_start(position))
        # A step's windows must be whole, and a further batch must be in sight to tell that it isn't the last.
        needed = self._window_start(position + batch - 1) + self._window + batch
        floor = self._window_start(position - self._ahead)  # what a short rollback would return to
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
        return View(Order.of(plan, epoch, seen, seekable=False), blocks, stop, ended, first_row)

    def close(self) -> None:
        for each in filter(None, [self._current, self._unclaimed]):
            each.cancel()

    def _window_start(self, position: int) -> int:
        return position - position % self._window

    def _pass_for(self, epoch: int, row: int) -> _Pass:
        if self._current is None or epoch != self._epoch or row < self._current.first_row:
            if self._current:
                self._current.cancel()
            self._current = self._unclaimed or _Pass(self._execute(), self._ahead)
            self._epoch, self._unclaimed = epoch, None
        return self._current
