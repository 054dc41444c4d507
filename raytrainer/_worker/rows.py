"""A worker's loaders, and which rows it reads in each step."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice

from raytrainer._core.settings import Plan
from raytrainer._data.feed import View
from raytrainer._data.loader import Columns, Loader
from raytrainer._data.steps import cut, deal, micro_batches, split_evenly, split_in_proportion
from raytrainer._worker.messages import StepRange

Split = tuple[str, ...]
TRAIN: Split = ("train",)


def step_layouts(
    steps: StepRange, plan: Plan, workers: int, *, in_turn: bool
) -> Iterator[tuple[list[range], tuple[range, ...]]]:
    """For each step: the positions of its micro-batches, and each rank's share of those micro-batches.

    With `in_turn` the micro-batches end roughly in their order, so an owner can add each gradient as it comes.
    """
    for step in islice(cut(range(steps.position, steps.view.stop), plan.batch_size), steps.max_steps):
        parts = micro_batches(step, plan)
        if steps.shares:
            yield parts, split_in_proportion(len(parts), steps.shares)
        else:
            yield parts, (deal if in_turn else split_evenly)(len(parts), workers)


class RowReader:
    """Keeps one loader for each split. While it waits for data it calls `check_open`, which may raise."""

    def __init__(self, check_open: Callable[[], None]) -> None:
        self.loaders = defaultdict[Split, Loader](Loader)
        self.column_names: Collection[str] = ()
        """Those of the rows that were read last, for error messages."""
        self._check_open, self._waited_at = check_open, -math.inf

    @property
    def is_waiting(self) -> bool:
        return time.monotonic() - self._waited_at < 1

    def read(
        self, split: Split, view: View, positions: Iterable[range]
    ) -> closing[Generator[Columns, None, None]]:
        def generate() -> Generator[Columns, None, None]:
            for columns in self.loaders[split].read(view, positions, self._while_waiting):
                self.column_names = list(columns)
                yield columns

        return closing(generate())

    def first_micro_batch(self, head: View, plan: Plan) -> Columns:
        rows = range(min(head.stop, plan.micro_batch_size or plan.batch_size))
        with self.read(("head",), head, [rows]) as loaded:
            return next(loaded)

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()

    def _while_waiting(self) -> None:
        self._check_open()
        self._waited_at = time.monotonic()
