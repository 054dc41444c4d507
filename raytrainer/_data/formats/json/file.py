"""The `DataFile` for JSON files."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from raytrainer._data.extension_types import JSON
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import skip_rows
from raytrainer._data.formats.json.rows import ONE_OBJECT_A_ROW, Row, is_array, json_rows, parse_row
from raytrainer._data.formats.json.scanner import JsonScanner, MissingValues, check_keys, read_with_arrow
from raytrainer._data.formats.json.value_stats import ValueStats
from raytrainer._data.formats.line_errors import abbreviate, line_error
from raytrainer._data.formats.text import Text, TextFile
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JsonLinesFile(TextFile):
    """A JSON Lines file, or a file that is one array of objects. A key's type is inferred from all rows."""

    TITLE = "JSON"

    keys: tuple[str, ...]
    missing: MissingValues
    characters: int
    column_stats: Mapping[str, ValueStats]
    """The statistics of each column. They are dropped once the types are resolved."""
    as_text: frozenset[str] = frozenset()
    """The columns that are read as text first, and then cast to their stated type."""
    floats: Sequence[str] = ()

    @classmethod
    def scan(cls, entry: FileEntry, options: Options) -> Self:
        text, found = Text.scan(entry, options.encoding, rows_are_lines=False), JsonScanner(entry, options)
        for batch in json_rows(text):
            found.add(batch)
        all_nested = all(values.lines.keys() & {dict, list} for values in found.columns.values())
        if found.rows == 1 and entry.extension == "json" and all_nested and not is_array(text):
            raise line_error(entry, 1, f"this is one JSON document. {ONE_OBJECT_A_ROW}")
        known = tuple(found.keys), found.missing, found.characters, found.columns
        return cls(entry, pa.schema([]), (found.rows,), found.size, None, text, *known)

    @classmethod
    def resolve_types(
        cls, files: Sequence[Self], options: Options, training_schema: TrainingSchema
    ) -> Sequence[Self]:
        """Gives all files one schema. A key that a whole file lacks is missing in that file's rows."""
        columns, kinds, as_text = dict[str, ValueStats](), dict[str, pa.DataType](), set[str]()
        for file in files:
            for name, values in file.column_stats.items():
                (merged := columns.setdefault(name, ValueStats())).merge(values)
                kind = None if name in kinds else _special_type(file.entry, name, merged, options)
                if kind is not None:
                    kinds[name] = kind
                    as_text |= {name} if kind != JSON else set()
        typed = {name: values for name, values in columns.items() if name not in kinds}
        if files:
            rows, characters = sum(file.rows for file in files), sum(file.characters for file in files)
            check_keys(files[-1].entry, typed, rows, characters)
            _warn_of_uneven_keys(files[0].entry, typed, options)
        for name, values in typed.items():
            own = values.arrow_type()
            widens = name in training_schema.floats and own in (pa.null(), pa.int64()) and not values.inexact
            kinds[name] = pa.float64() if widens else own
        schema = pa.schema({name: kinds[name] for name in columns})
        keys = tuple(dict.fromkeys(key for file in files for key in file.keys))
        floats = [name for name in columns if kinds[name] == pa.float64()]
        return [
            replace(
                file,
                schema=schema,
                keys=keys,
                column_stats={},
                as_text=frozenset(as_text),
                floats=[
                    n
                    for n in floats
                    if n in training_schema.floats or float in file.column_stats.get(n, ValueStats()).lines
                ],
            )
            for file in files
        ]

    @property
    def training_schema(self) -> TrainingSchema:
        return TrainingSchema(floats=self.floats)

    @property
    def unread(self) -> Sequence[str]:
        read = set(self.schema.names)
        return [name for name in self.keys if name not in read]

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        # Arrow's parser is faster and releases the GIL, but it handles only plain types.
        is_plain = not self.missing.values and not self.as_text and JSON not in schema.types
        for batch in skip_rows(skip, json_rows(self.text)):
            table = None
            if is_plain:
                with suppress(pa.ArrowException):
                    table = read_with_arrow([content for _, content in batch], schema)
            yield self._read_with_python(batch, schema) if table is None else table

    def _read_with_python(self, batch: list[Row], schema: pa.Schema) -> pa.Table:
        rows = [parse_row(self.entry, *row) for row in batch]
        try:
            columns = [self._column(each, [row.get(each.name) for row in rows]) for each in schema]
            return pa.table(columns, schema=schema)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            if len(batch) == 1:
                cause = (
                    f"{abbreviate(batch[0][1])} can't be read: {error}. Mend it, or state rt.Files(types=...)"
                )
                raise line_error(self.entry, batch[0][0], f"{cause} with 'json' for its column.") from None
        # Bisect to find the line that fails.
        half = len(batch) // 2
        return pa.concat_tables(self._read_with_python(part, schema) for part in (batch[:half], batch[half:]))

    def _column(self, column: pa.Field, values: list[Any]) -> pa.Array:
        if self.missing.values:
            values = list(map(self.missing.apply, values))
        if column.type == JSON:
            return JSON.array(values)
        if column.name in self.as_text:
            values = [each if each is None or isinstance(each, str) else json.dumps(each) for each in values]
        return pa.array(values, column.type)


def _special_type(entry: FileEntry, name: str, values: ValueStats, options: Options) -> pa.DataType | None:
    """Returns JSON or string for a column whose values fit no single Arrow type, and otherwise None.

    `values` covers the files up to and including `entry`, so any conflict in it first appears in that file.
    """
    stated, conflict, rounded = options.types.get(name), values.conflict(), values.rounded()
    if stated is not None:
        return JSON if stated == JSON else pa.string() if conflict or (rounded and values.inexact) else None
    if conflict:
        cause = (
            f"{name!r} has {conflict[1]}, so its values arrive as they are written, in a list. If one stands for a "
            f"gap, list it in rt.Files(missing=[...]). If not, rt.Files(types={{{name!r}: 'json'}}) says so."
        )
        log.warning("%s", line_error(entry, conflict[0], cause))
        return JSON
    if rounded:
        cause = f"{name!r} has {rounded[1]}, which a column of floats can't hold exactly"
        raise line_error(
            entry, rounded[0], f"{cause}. Read it as it is written with rt.Files(types={{{name!r}: 'json'}})."
        )
    return None


def _warn_of_uneven_keys(entry: FileEntry, columns: Mapping[str, ValueStats], options: Options) -> None:
    uneven = (name for name in columns if name not in options.types and columns[name].has_uneven_keys())
    if (name := next(uneven, None)) is not None:
        log.warning(
            "The objects under %r in %s differ in their keys, so each gets the others' keys with None. "
            "rt.Files(types={%r: 'json'}) gives them as they are written.",
            *(name, entry, name),
        )
