"""JSON Lines, and files that are one JSON array of objects. A key's type follows from all the rows."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from raytrainer._data.extension_types import JSON
from raytrainer._data.formats.base import skipping
from raytrainer._data.formats.json_rows import ONE_OBJECT_A_ROW, Row, is_array, json_rows, parse_row
from raytrainer._data.formats.json_schema import Values
from raytrainer._data.formats.json_survey import Missing, Survey, check_keys, read_with_arrow
from raytrainer._data.formats.text import Text, TextFile, fault, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JsonLinesFile(TextFile):
    TITLE = "JSON"

    keys: tuple[str, ...]
    missing: Missing
    characters: int
    seen: Mapping[str, Values]
    """What the survey saw in each column. It is dropped once the types are settled."""
    as_text: frozenset[str] = frozenset()
    """The columns whose values reach their stated type by way of text."""
    floats: Sequence[str] = ()

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text, found = Text.survey(entry, options.encoding, rows_are_lines=False), Survey(entry, options)
        for batch in json_rows(text):
            found.add(batch)
        all_nested = all(values.lines.keys() & {dict, list} for values in found.columns.values())
        if found.rows == 1 and entry.extension == "json" and all_nested and not is_array(text):
            raise fault(entry, 1, f"this is one JSON document. {ONE_OBJECT_A_ROW}")
        known = tuple(found.keys), found.missing, found.characters, found.columns
        return cls(entry, pa.schema([]), (found.rows,), found.size, None, text, *known)

    @classmethod
    def settle(
        cls, files: Sequence[Self], options: Options, training_schema: TrainingSchema
    ) -> Sequence[Self]:
        """A key that a whole file lacks is missing in its rows."""
        columns, kinds, as_text = dict[str, Values](), dict[str, pa.DataType](), set[str]()
        for file in files:
            for name, values in file.seen.items():
                (merged := columns.setdefault(name, Values())).merge(values)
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
                seen={},
                as_text=frozenset(as_text),
                floats=[
                    n
                    for n in floats
                    if n in training_schema.floats or float in file.seen.get(n, Values()).lines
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
        # Arrow's parser is faster, and lets other threads run, but it knows only plain types.
        is_plain = not self.missing.values and not self.as_text and JSON not in schema.types
        for batch in skipping(skip, json_rows(self.text)):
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
                cause = f"{shown(batch[0][1])} can't be read: {error}. Mend it, or state rt.Files(types=...)"
                raise fault(self.entry, batch[0][0], f"{cause} with 'json' for its column.") from None
        half = len(batch) // 2  # to find the line
        return pa.concat_tables(self._read_with_python(part, schema) for part in (batch[:half], batch[half:]))

    def _column(self, column: pa.Field, values: list[Any]) -> pa.Array:
        if self.missing.values:
            values = list(map(self.missing.apply, values))
        if column.type == JSON:
            return JSON.array(values)
        if column.name in self.as_text:
            values = [each if each is None or isinstance(each, str) else json.dumps(each) for each in values]
        return pa.array(values, column.type)


def _special_type(entry: Entry, name: str, values: Values, options: Options) -> pa.DataType | None:
    """For a column that its values' own Arrow type can't hold. Its values end with those of this file."""
    stated, clash, rounded = options.types.get(name), values.clash(), values.rounded()
    if stated is not None:
        return JSON if stated == JSON else pa.string() if clash or (rounded and values.inexact) else None
    if clash:
        cause = (
            f"{name!r} has {clash[1]}, so its values arrive as they are written, in a list. If one stands for a gap, "
            f"list it in rt.Files(missing=[...]). If not, rt.Files(types={{{name!r}: 'json'}}) says so."
        )
        log.warning("%s", fault(entry, clash[0], cause))
        return JSON
    if rounded:
        cause = f"{name!r} has {rounded[1]}, which a column of floats can't hold exactly"
        raise fault(
            entry, rounded[0], f"{cause}. Read it as it is written with rt.Files(types={{{name!r}: 'json'}})."
        )
    return None


def _warn_of_uneven_keys(entry: Entry, columns: Mapping[str, Values], options: Options) -> None:
    for name in [name for name in columns if name not in options.types and columns[name].has_uneven_keys()][
        :1
    ]:
        log.warning(
            "The objects under %r in %s differ in their keys, so each gets the others' keys with None. "
            "rt.Files(types={%r: 'json'}) gives them as they are written.",
            *(name, entry, name),
        )
