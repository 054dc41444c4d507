"""Every recorded point. It is stored with each checkpoint, and MLflow catches up from it."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "epoch": pa.int64(),
        "key": pa.string(),
        "value": pa.float64(),
        "time_ms": pa.int64(),
    }
)
_LOOSE_POINTS = 4096


class Point(NamedTuple):
    step: int
    epoch: int
    key: str
    value: float
    time_ms: int


class History:
    def __init__(self, table: pa.Table | None = None) -> None:
        self._table = SCHEMA.empty_table() if table is None else table
        self._loose: list[Point] = []

    def add(self, step: int, epoch: int, values: Mapping[str, float]) -> list[Point]:
        now = time.time_ns() // 1_000_000
        points = [Point(step, epoch, key, float(value), now) for key, value in values.items()]
        self._loose += points
        if len(self._loose) >= _LOOSE_POINTS:
            self._table, self._loose = self.table(), []
        return points

    def table(self) -> pa.Table:
        if not self._loose:
            return self._table
        return pa.concat_tables([self._table, pa.table(list(zip(*self._loose, strict=True)), schema=SCHEMA)])

    def validated_at(self, step: int) -> dict[str, float]:
        """That step's validation metrics, if it had any."""
        points = self.table().filter(pc.field("step") == step).to_pylist()
        return {point["key"]: point["value"] for point in points if point["key"].startswith("valid/")}

    def curve(self, key: str) -> dict[int, float]:
        """One key's values, by step."""
        points = self.table().filter(pc.field("key") == key)
        return dict(zip(points["step"].to_pylist(), points["value"].to_pylist(), strict=True))

    def last_steps(self) -> dict[int, int]:
        """The last recorded step of each epoch."""
        last = self.table().group_by("epoch", use_threads=False).aggregate([("step", "max")])
        return dict(zip(last["epoch"].to_pylist(), last["step_max"].to_pylist(), strict=True))

    def last_values(self) -> dict[str, float]:
        last = self.table().group_by("key", use_threads=False).aggregate([("value", "last")])
        return dict(zip(last["key"].to_pylist(), last["value_last"].to_pylist(), strict=True))
