"""Data whose rows are numbered and counted, and can be read wherever its catalog is sent."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer._data.training_schema import TrainingSchema

_ROWS_AT_A_TIME, _ROWS_IN_A_CUT = 8, 512


class Catalog(ABC):
    rows: int
    columns: Sequence[str] | None = None
    """Where they are known without reading a row."""
    size = 0
    """At least how many bytes the rows take in memory."""
    lanes = 1
    """How many places an epoch reads from side by side."""
    streams_in_lanes = True
    """Whether that many cursors are affordable. If not, the data is small, and is read once."""
    training_schema = TrainingSchema()
    repeats = True
    """Whether a row is the same in every epoch, and reading it draws on no random generator."""

    @abstractmethod
    def tables(self, start: int) -> Iterator[pa.Table]:
        """The rows from number `start` on, a few at a time."""

    @abstractmethod
    def cuts(self) -> list[range]:
        """Stretches that are cheap to read apart from each other."""

    def identity(self) -> dict[str, Any]:
        """JSON values that tell data apart where it is too large to read for that."""
        return {}


class RowCatalog(Catalog):
    """Any row costs as much as any other, so it needs neither lanes nor windows."""

    @abstractmethod
    def take(self, rows: np.ndarray, seed: int = 0, epoch: int = 0) -> pa.Table: ...

    def tables(self, start: int) -> Iterator[pa.Table]:
        for at in range(start, self.rows, _ROWS_AT_A_TIME):
            yield self.take(np.arange(at, min(self.rows, at + _ROWS_AT_A_TIME)))

    def cuts(self) -> list[range]:
        return [range(at, min(self.rows, at + _ROWS_IN_A_CUT)) for at in range(0, self.rows, _ROWS_IN_A_CUT)]
