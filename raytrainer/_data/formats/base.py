"""What every format knows of a file once it has been surveyed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pyarrow as pa
import xxhash

from raytrainer._core.errors import DataError
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

MOST_ROW_BYTES = 1 << 28
TABLE_BYTES = 1 << 20
"""About how much a reader hands over at a time."""
_SAMPLES, _SAMPLE_BYTES = 8, 1 << 16


@dataclass(frozen=True)
class DataFile:
    TITLE: ClassVar[str]
    SURVEY_READS_ROWS: ClassVar[bool] = True

    entry: Entry
    schema: pa.Schema
    pieces: tuple[int, ...]
    """The rows of each stretch that can be read without the ones before it."""
    size: int
    """About how many bytes the rows take in memory."""
    cursor_bytes: int | None
    """The memory that reading it takes. None where a reader has to start at the top."""

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        raise NotImplementedError

    @classmethod
    def settle(
        cls, files: Sequence[Any], options: Options, training_schema: TrainingSchema
    ) -> Sequence["DataFile"]:
        """Decide what only all the files together can tell."""
        return files

    @property
    def rows(self) -> int:
        return sum(self.pieces)

    @property
    def training_schema(self) -> TrainingSchema:
        """Only formats that leave types open set one."""
        return TrainingSchema()

    @property
    def unread(self) -> Sequence[str]:
        """The columns that its schema leaves out because they weren't asked for."""
        return ()

    @property
    def empty_columns(self) -> Sequence[str]:
        """The columns that are known to have no value, so that their type means nothing."""
        return ()

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The rows from number `skip` on, with at least these columns."""
        raise NotImplementedError

    def digest(self) -> str:
        """Of the size and some evenly spaced samples, the first and the last bytes among them."""
        size, digest = self.entry.size, xxhash.xxh3_64(str(self.entry.size).encode())
        with self.entry.open() as file:
            for start in sorted({max(0, size - _SAMPLE_BYTES) * n // _SAMPLES for n in range(_SAMPLES + 1)}):
                digest.update(file.read_at(min(size, _SAMPLE_BYTES), start))
        return digest.hexdigest()


def skipping(rows: int, tables: Iterator[Any]) -> Iterator[Any]:
    """For anything that has a length and can be sliced."""
    for table in tables:
        if rows < len(table):
            yield table[rows:] if rows else table
        rows = max(0, rows - len(table))


def check_row_size(entry: Entry, size: int, rows: int) -> None:
    if size > MOST_ROW_BYTES * rows > 0:
        raise DataError(
            f"{entry} has rows of {size // rows >> 20:,} MiB, and the limit is {MOST_ROW_BYTES >> 20} MiB. "
            "Cut them into smaller ones, or store paths and load them in collate."
        )
