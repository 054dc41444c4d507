"""Reads a JSON file through, to learn its keys and to check its limits before Arrow's parser sees it."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from raytrainer._core.errors import DataError
from raytrainer._data.extension_types import JSON
from raytrainer._data.formats.json_rows import Row, parse_row, too_deep
from raytrainer._data.formats.json_schema import TooDeepError, TooWideError, Values, check_depth
from raytrainer._data.formats.limits import MAX_COLUMNS
from raytrainer._data.formats.text import fault, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options

_MAX_GAPS_PER_CHARACTER, _ALWAYS_ALLOWED_GAPS = 32, 1 << 25


class Missing:
    """The values that `Files.missing` names. A text such as "-999" names that number too."""

    def __init__(self, texts: Sequence[str] | None) -> None:
        self.values: set[Any] = set(texts or ())
        for text in texts or ():
            with suppress(RecursionError, ValueError):
                if type(number := json.loads(text)) in (int, float):
                    self.values.add(number)

    def apply(self, value: Any) -> Any:
        return None if type(value) in (str, int, float) and value in self.values else value


class Survey:
    """What one file's rows hold."""

    def __init__(self, entry: Entry, options: Options) -> None:
        self.rows = self.characters = self.size = 0
        self.keys: dict[str, None] = {}
        """The rows' own keys, also those that weren't asked for."""
        self.columns: dict[str, Values] = {}
        self.missing = Missing(options.missing)
        self._entry, self._wanted = entry, set(options.columns or ())
        self._untyped = {name for name, kind in options.types.items() if kind == JSON}
        """The columns that need no Arrow type, so their values are no longer looked at."""

    def add(self, batch: list[Row]) -> None:
        rows, seen = [parse_row(self._entry, *row) for row in batch], dict[str, Values]()
        for (line, _), row in zip(batch, rows, strict=True):
            self._add_row(line, row, seen)
        for name, values in seen.items():
            self.columns.setdefault(name, Values()).merge(values)
            if self.columns[name].clash():
                self._untyped.add(name)
        typed = {name: values for name, values in seen.items() if name not in self._untyped}
        characters = sum(len(content) for _, content in batch)
        check_keys(self._entry, typed, len(batch), characters)
        check_key_count(
            self._entry, {name: self.columns[name] for name in self.columns.keys() - self._untyped}
        )
        self.rows, self.characters = self.rows + len(batch), self.characters + characters
        self.size += self._size_of(batch, rows, typed) + characters * (len(typed) < len(seen))

    def _add_row(self, line: int, row: dict[str, Any], seen: dict[str, Values]) -> None:
        name = ""
        try:
            for name, value in row.items():
                if name not in self.keys and len(self.keys) <= MAX_COLUMNS:
                    self.keys[name] = None
                if (values := seen.get(name)) is None:
                    if self._wanted and name not in self._wanted:
                        continue
                    if len(self.keys) > MAX_COLUMNS and not self._wanted:
                        raise _too_many_keys(self._entry, line)
                    values = seen[name] = Values()
                if name in self._untyped:
                    check_depth(value)
                else:
                    values.add(self.missing.apply(value) if self.missing.values else value, line)
        except TooDeepError:
            raise too_deep(self._entry, line) from None
        except TooWideError:
            raise _too_many_nested_keys(self._entry, name) from None

    def _size_of(self, batch: list[Row], rows: list[dict[str, Any]], names: Collection[str]) -> int:
        """The bytes that Arrow needs for these columns. The order of large data depends on this exact figure."""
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
    table.validate(full=True)  # Arrow miscounts lists that hold only nulls
    return table


def check_keys(entry: Entry, columns: Mapping[str, Values], rows: int, characters: int) -> None:
    """Every row gets every key, so keys that are data, such as ids, would take their number squared."""
    check_key_count(entry, columns)
    gaps = {name: values.gaps(rows) for name, values in columns.items()}
    if (total := sum(gaps.values())) <= max(_ALWAYS_ALLOWED_GAPS, _MAX_GAPS_PER_CHARACTER * characters):
        return
    worst = max(gaps, key=gaps.__getitem__)
    raise DataError(
        f"{entry} has so many different keys that filling them in for all rows takes {total:,} missing values. The "
        f"limit is {_MAX_GAPS_PER_CHARACTER} for each character of the file. "
        + (_as_json(worst) if gaps[worst] > rows else _CHOOSE_KEYS)
    )


def check_key_count(entry: Entry, columns: Mapping[str, Values]) -> None:
    counts = {name: sum(len(place.keys) for place in values.places()) for name, values in columns.items()}
    if sum(counts.values()) > MAX_COLUMNS:
        raise _too_many_nested_keys(entry, max(counts, key=counts.__getitem__))
    if len(columns) > MAX_COLUMNS:
        raise DataError(
            f"With {entry}, the data is past the limit of {MAX_COLUMNS:,} different keys. {_CHOOSE_KEYS}"
        )


_CHOOSE_KEYS = "Choose some keys with rt.Files(columns=...)."


def _as_json(name: str) -> str:
    return f"Read {shown(name)} as it is written with rt.Files(types={{{name!r}: 'json'}})."


def _too_many_keys(entry: Entry, line: int) -> DataError:
    return fault(
        entry, line, f"the rows are past the limit of {MAX_COLUMNS:,} different keys. {_CHOOSE_KEYS}"
    )


def _too_many_nested_keys(entry: Entry, name: str) -> DataError:
    return DataError(f"{entry} is past the limit of {MAX_COLUMNS:,} different nested keys. {_as_json(name)}")
