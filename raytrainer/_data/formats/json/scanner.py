"""Scans a JSON file to learn its keys, and to check its limits before Arrow's parser sees it."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from raytrainer._core.errors import DataError
from raytrainer._data.extension_types import JSON
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.json.rows import Row, parse_row, too_deep
from raytrainer._data.formats.json.value_stats import TooDeepError, TooWideError, ValueStats, check_depth
from raytrainer._data.formats.limits import MAX_COLUMNS
from raytrainer._data.formats.line_errors import abbreviate, line_error
from raytrainer._data.options import Options

_MAX_NULLS_PER_CHARACTER, _ALWAYS_ALLOWED_NULLS = 32, 1 << 25


class MissingValues:
    """The values that `Files.missing` lists. A string such as "-999" also matches that number."""

    def __init__(self, texts: Sequence[str] | None) -> None:
        self.values: set[Any] = set(texts or ())
        for text in texts or ():
            with suppress(RecursionError, ValueError):
                if type(number := json.loads(text)) in (int, float):
                    self.values.add(number)

    def apply(self, value: Any) -> Any:
        return None if type(value) in (str, int, float) and value in self.values else value


class JsonScanner:
    """Collects the row count, size and column statistics of one JSON file, a batch at a time."""

    def __init__(self, entry: FileEntry, options: Options) -> None:
        self.rows = self.characters = self.size = 0
        self.keys: dict[str, None] = {}
        """The top-level keys, including those that the user didn't ask for."""
        self.columns: dict[str, ValueStats] = {}
        self.missing = MissingValues(options.missing)
        self._entry, self._wanted = entry, set(options.columns or ())
        self._untyped = {name for name, kind in options.types.items() if kind == JSON}
        """The columns that stay raw JSON, and so need no statistics."""

    def add(self, batch: list[Row]) -> None:
        rows, batch_stats = [parse_row(self._entry, *row) for row in batch], dict[str, ValueStats]()
        for (line, _), row in zip(batch, rows, strict=True):
            self._add_row(line, row, batch_stats)
        for name, values in batch_stats.items():
            self.columns.setdefault(name, ValueStats()).merge(values)
            if self.columns[name].conflict():
                self._untyped.add(name)
        typed = {name: values for name, values in batch_stats.items() if name not in self._untyped}
        characters = sum(len(content) for _, content in batch)
        check_keys(self._entry, typed, len(batch), characters)
        check_key_count(
            self._entry, {name: self.columns[name] for name in self.columns.keys() - self._untyped}
        )
        self.rows, self.characters = self.rows + len(batch), self.characters + characters
        self.size += self._size_of(batch, rows, typed) + characters * (len(typed) < len(batch_stats))

    def _add_row(self, line: int, row: dict[str, Any], batch_stats: dict[str, ValueStats]) -> None:
        name = ""
        try:
            for name, value in row.items():
                if name not in self.keys and len(self.keys) <= MAX_COLUMNS:
                    self.keys[name] = None
                if (values := batch_stats.get(name)) is None:
                    if self._wanted and name not in self._wanted:
                        continue
                    if len(self.keys) > MAX_COLUMNS and not self._wanted:
                        raise _too_many_keys(self._entry, line)
                    values = batch_stats[name] = ValueStats()
                if name in self._untyped:
                    check_depth(value)
                else:
                    values.add(self.missing.apply(value) if self.missing.values else value, line)
        except TooDeepError:
            raise too_deep(self._entry, line) from None
        except TooWideError:
            raise _too_many_nested_keys(self._entry, name) from None

    def _size_of(self, batch: list[Row], rows: list[dict[str, Any]], names: Collection[str]) -> int:
        """Returns the size of these columns in Arrow. The row order of large data depends on the exact figure."""
        lines = [content for _, content in batch]
        if len(names) < len(self.keys):
            lines = [json.dumps({key: row[key] for key in row if key in names}) for row in rows]
        with suppress(pa.ArrowException):
            return read_with_arrow(lines, None).nbytes
        return sum(map(len, lines))


def read_with_arrow(lines: list[str], schema: pa.Schema | None) -> pa.Table:
    content = "\n".join(lines).encode()
    table = pyarrow.json.read_json(
        pa.BufferReader(content),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if schema else "infer"),
    )
    # Arrow's parser builds invalid arrays from lists that hold only nulls.
    table.validate(full=True)
    return table


def check_keys(entry: FileEntry, columns: Mapping[str, ValueStats], rows: int, characters: int) -> None:
    """Raises if there are too many keys, or if filling in the absent ones would take too many nulls.

    Every row gets every key, so keys that are really data, such as ids, would take quadratic memory.
    """
    check_key_count(entry, columns)
    nulls = {name: values.padding_nulls(rows) for name, values in columns.items()}
    if (total := sum(nulls.values())) <= max(_ALWAYS_ALLOWED_NULLS, _MAX_NULLS_PER_CHARACTER * characters):
        return
    worst = max(nulls, key=nulls.__getitem__)
    raise DataError(
        f"{entry} has so many different keys that filling them in for all rows takes {total:,} missing values. The "
        f"limit is {_MAX_NULLS_PER_CHARACTER} for each character of the file. "
        + (_as_json(worst) if nulls[worst] > rows else _CHOOSE_KEYS)
    )


def check_key_count(entry: FileEntry, columns: Mapping[str, ValueStats]) -> None:
    counts = {name: sum(len(node.keys) for node in values.nodes()) for name, values in columns.items()}
    if sum(counts.values()) > MAX_COLUMNS:
        raise _too_many_nested_keys(entry, max(counts, key=counts.__getitem__))
    if len(columns) > MAX_COLUMNS:
        raise DataError(
            f"With {entry}, the data is past the limit of {MAX_COLUMNS:,} different keys. {_CHOOSE_KEYS}"
        )


_CHOOSE_KEYS = "Choose some keys with rt.Files(columns=...)."


def _as_json(name: str) -> str:
    return f"Read {abbreviate(name)} as it is written with rt.Files(types={{{name!r}: 'json'}})."


def _too_many_keys(entry: FileEntry, line: int) -> DataError:
    return line_error(
        entry, line, f"the rows are past the limit of {MAX_COLUMNS:,} different keys. {_CHOOSE_KEYS}"
    )


def _too_many_nested_keys(entry: FileEntry, name: str) -> DataError:
    return DataError(f"{entry} is past the limit of {MAX_COLUMNS:,} different nested keys. {_as_json(name)}")
