"""The base class of the file formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pyarrow as pa
import xxhash

from raytrainer._core.errors import DataError
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

MAX_ROW_BYTES = 1 << 28
TABLE_BYTES = 1 << 20
"""The approximate size of each table that a reader yields."""
_SAMPLES, _SAMPLE_BYTES = 8, 1 << 16


@dataclass(frozen=True)
class DataFile(ABC):
    """One scanned file, which knows its schema and row count and can read its rows.

    A format subclasses this and implements `scan` and `tables`. `scan` runs once for each file, perhaps on
    another node, so instances must be picklable. `resolve_types` then sees all the files together. `tables` may
    run many times.
    """

    TITLE: ClassVar[str]
    """The format's name in error messages."""
    SCAN_READS_ROWS: ClassVar[bool] = True
    """Whether `scan` reads the whole file. If so, it runs on the cluster and not in the driver."""

    entry: FileEntry
    schema: pa.Schema
    segment_rows: tuple[int, ...]
    """The row count of each part that can be read by itself, such as a Parquet row group."""
    size: int
    """The approximate size of the rows in memory, in bytes."""
    cursor_bytes: int | None
    """The memory that one open reader of the file needs, or None if the file can't seek."""

    @classmethod
    @abstractmethod
    def scan(cls, entry: FileEntry, options: Options) -> Self:
        """Reads as much of the file as is needed to learn its schema, row count and size."""

    @classmethod
    def resolve_types(
        cls, files: Sequence[Any], options: Options, training_schema: TrainingSchema
    ) -> Sequence["DataFile"]:
        """Returns the files with their final schemas. Formats that infer types from values override this."""
        return files

    @property
    def rows(self) -> int:
        return sum(self.segment_rows)

    @property
    def training_schema(self) -> TrainingSchema:
        """What was inferred about the types, so that other splits can be read the same way."""
        return TrainingSchema()

    @property
    def unread(self) -> Sequence[str]:
        """The columns that the schema leaves out because the user didn't ask for them."""
        return ()

    @property
    def empty_columns(self) -> Sequence[str]:
        """The columns that are known to have no values, so that their inferred type is arbitrary."""
        return ()

    @abstractmethod
    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the rows from row `skip` on, in tables that have at least `columns`."""

    def digest(self) -> str:
        """Hashes the file's size and evenly spaced samples of it, including its first and last bytes."""
        size, digest = self.entry.size, xxhash.xxh3_64(str(self.entry.size).encode())
        with self.entry.open() as file:
            for start in sorted({max(0, size - _SAMPLE_BYTES) * n // _SAMPLES for n in range(_SAMPLES + 1)}):
                digest.update(file.read_at(min(size, _SAMPLE_BYTES), start))
        return digest.hexdigest()


def skip_rows(rows: int, tables: Iterator[Any]) -> Iterator[Any]:
    """Drops the first `rows` rows from a sequence of tables, record batches or lists."""
    for table in tables:
        if rows < len(table):
            yield table[rows:] if rows else table
        rows = max(0, rows - len(table))


def check_row_size(entry: FileEntry, size: int, rows: int) -> None:
    """Raises if `rows` rows that take `size` bytes are, on average, over the limit for one row."""
    if size > MAX_ROW_BYTES * rows > 0:
        raise DataError(
            f"{entry} has rows of {size // rows >> 20:,} MiB, and the limit is {MAX_ROW_BYTES >> 20} MiB. "
            "Cut them into smaller ones, or store paths and load them in collate."
        )
