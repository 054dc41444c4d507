"""What the driver knows of a data set: handles to blocks of rows, never the rows themselves."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._core.settings import Plan
from raytrainer._data.order import Order
from raytrainer._data.steps import count_steps

SEED_IT = (
    "Seed all randomness in the pipeline, such as random_shuffle(seed=...), or move it into Task.collate."
)


class Block(Protocol):
    @property
    def key(self) -> str:
        """Names the block in a worker's cache."""

    @property
    def rows(self) -> int: ...

    def load(self) -> pa.Table: ...


@dataclass(frozen=True)
class LocalBlock:
    table: pa.Table
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rows(self) -> int:
        return self.table.num_rows

    def load(self) -> pa.Table:
        return self.table


@dataclass(frozen=True)
class View:
    """As much of one epoch as can be read now."""

    order: Order
    blocks: tuple[Block, ...]
    stop: int
    """Steps may be cut from the positions below this."""
    ends_epoch: bool = True
    first_row: int = 0
    """The number of the first block's first row. A stream has let the earlier ones go."""
    passing: bool = False
    """Whether its blocks are read in turn, and then never again."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The training data's types by column, if these are other data's rows."""


@dataclass(frozen=True)
class Shape:
    """What the order and a resume need to know of data that has been counted."""

    rows: int
    window: int
    lanes: int
    fingerprint: dict[str, Any]

    def order(self, plan: Plan, epoch: int) -> Order:
        return Order.of(plan, epoch, self.rows, self.window, self.lanes)


class Feed(Protocol):
    @property
    def rows(self) -> int | None:
        """The rows in an epoch, where that is known before it has run."""

    @property
    def window(self) -> int:
        """The rows that are shuffled together. A stream knows it once it has given its head."""

    def view(self, epoch: int, position: int, idle: Callable[[], None]) -> View:
        """Wait, calling `idle`, until a step can start at `position`."""

    def head(self, idle: Callable[[], None]) -> View:
        """The leading rows, in the data's own order."""

    def fingerprint(self, idle: Callable[[], None]) -> dict[str, Any]:
        """JSON values that change when the data does."""

    def witness(self, position: int, idle: Callable[[], None]) -> str | None:
        """For data that may not repeat itself: a digest of the rows just before a position in the last view."""

    def begins_alike(self, idle: Callable[[], None]) -> bool:
        """Whether the last view, which starts an epoch, has the leading rows of the fingerprint."""

    def close(self) -> None: ...


class IndexedFeed:
    """Data whose blocks are all known, and are indexed in place."""

    def __init__(self, blocks: Iterable[Block], plan: Plan, shape: Shape, passing: bool = False) -> None:
        self.blocks = tuple(block for block in blocks if block.rows)
        self.rows, self.window = shape.rows, shape.window
        self.types: Mapping[str, str] = {}
        self._plan, self._shape, self._passing = plan, shape, passing

    def view(self, epoch: int, position: int, idle: Callable[[], None]) -> View:
        return View(
            self._shape.order(self._plan, epoch), self.blocks, last_position(self.rows, position, self._plan)
        )

    def head(self, idle: Callable[[], None] | None = None) -> View:
        return View(Order(self.rows), self.blocks, self.rows, passing=self._passing, types=self.types)

    def fingerprint(self, idle: Callable[[], None] | None = None) -> dict[str, Any]:
        return self._shape.fingerprint

    def witness(self, position: int, idle: Callable[[], None]) -> None:
        return None

    def begins_alike(self, idle: Callable[[], None]) -> bool:
        return True

    def close(self) -> None:
        pass


def last_position(rows: int, position: int, plan: Plan) -> int:
    """Where the steps that start at `position` end, in an epoch of `rows` rows."""
    left = max(0, rows - position)
    return position + min(left, count_steps(left, plan) * plan.batch_size)


def check_not_empty(rows: int, label: str, plan: Plan | None = None) -> None:
    """With a `plan`, the rows must also make at least one step."""
    if rows == 0:
        raise DataError(f"The {label} data has no rows. Check its path and any filter on it.")
    if plan and not count_steps(rows, plan):
        raise DataError(
            f"The {label} data has {rows} rows, so batch_size={plan.batch_size} with drop_last=True leaves "
            "no step. Lower Plan.batch_size, or set drop_last=False."
        )
