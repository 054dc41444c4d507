"""JSON Lines. A key's type follows from all the lines."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raytrainer._data.formats.base import skipping
from raytrainer._data.formats.text import Text, TextFile, fault, filled_lines, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._data.precedent import Precedent
from raytrainer._errors import DataError

_EXACT_IN_A_FLOAT = 2**53


@dataclass(frozen=True)
class JsonLinesFile(TextFile):
    TITLE = "JSON Lines"

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text, schema, rows, size = Text.survey(entry, options.encoding), pa.schema([]), 0, 0
        for batch in filled_lines(text):
            table = _parse(entry, batch, None, options.columns)
            try:
                schema = _joined(schema, table)
            except pa.ArrowException:
                for number, line in batch:
                    try:
                        schema = _joined(schema, _parse(entry, [(number, line)], None, options.columns))
                    except pa.ArrowException as error:
                        raise _changed_type(entry, number, error) from None
            rows, size = rows + len(batch), size + table.nbytes
        if rows == 1 and entry.extension == "json" and all(pa.types.is_nested(each.type) for each in schema):
            raise fault(
                entry, 1, "this is one JSON document. Write an object for each row, on a line of its own."
            )
        return cls(entry, schema, (rows,), size, None, text)

    @classmethod
    def settle(cls, files: Sequence[Self], options: Options, precedent: Precedent) -> Sequence[Self]:
        """A key that a whole file lacks is missing in its rows."""
        keys = dict.fromkeys(name for file in files for name in file.schema.names)

        def kind(file: Self, name: str) -> pa.DataType:
            own = file.schema.field(name).type if name in file.schema.names else pa.null()
            return pa.float64() if name in precedent.floats and own in (pa.null(), pa.int64()) else own

        return [replace(file, schema=pa.schema({name: kind(file, name) for name in keys})) for file in files]

    @property
    def precedent(self) -> Precedent:
        return Precedent(floats=[each.name for each in self.schema if each.type == pa.float64()])

    @property
    def unread(self) -> Sequence[str]:
        first = _object_on(self.entry, *next(filled_lines(self.text))[0])
        return [name for name in first if name not in self.schema.names]

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        for batch in skipping(skip, filled_lines(self.text)):
            table = _parse(self.entry, batch, schema, columns)
            _check_whole_numbers(self.entry, batch, table)
            yield table


def _parse(
    entry: Entry, batch: list[tuple[int, str]], schema: pa.Schema | None, columns: Sequence[str] | None
) -> pa.Table:
    if all(line.startswith("{") for _, line in batch):  # Arrow crashes on a bare null
        with suppress(pa.ArrowException):
            table = _read_json([line for _, line in batch], schema)
            if table.num_rows == len(batch):
                return table.select([name for name in table.column_names if not columns or name in columns])
    # Python's parser can tell the line, and can leave out an unwanted column whose type changes.
    rows = [_object_on(entry, number, line) for number, line in batch]
    try:
        return _read_json(
            [json.dumps({k: row[k] for k in row if not columns or k in columns}) for row in rows], schema
        )
    except pa.ArrowException as error:
        row = re.search(r" in row (\d+)", str(error))
        raise _changed_type(entry, batch[int(row[1]) if row else 0][0], error) from None


def _read_json(lines: list[str], schema: pa.Schema | None) -> pa.Table:
    content = "\n".join(lines).encode()
    table = pyarrow.json.read_json(
        pa.BufferReader(content),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if schema else "infer"),
    )
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:  # Arrow miscounts lists that hold only nulls
        rows = [json.loads(line) for line in lines]
        return pa.Table.from_struct_array(pa.array(rows, pa.struct(list(schema)) if schema else None))
    return table


def _check_whole_numbers(entry: Entry, batch: list[tuple[int, str]], table: pa.Table) -> None:
    for name in (each.name for each in table.schema if each.type == pa.float64()):
        for row in pc.indices_nonzero(
            pc.greater_equal(pc.abs(table[name]), float(_EXACT_IN_A_FLOAT))
        ).to_pylist():
            value = _object_on(entry, *batch[row])[name]
            if isinstance(value, int) and value != table[name][row].as_py():
                cause = f"{name!r} has {value}, which a column of floats can't hold exactly"
                raise fault(entry, batch[row][0], f"{cause}. Write it as text, or see rt.Files(columns=...).")


def _object_on(entry: Entry, number: int, line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (RecursionError, ValueError) as error:
        row = error
    if not isinstance(row, dict):
        raise fault(
            entry,
            number,
            f"{shown(line)} is no whole JSON object. JSON Lines has one object on each line. Replace the file if "
            "it is cut short, and convert a JSON array with `jq -c '.[]'`.",
        )
    return row


def _changed_type(entry: Entry, line: int, error: Exception) -> DataError:
    cause = re.sub(r" in row \d+|^JSON parse error: ", "", str(error))
    return fault(entry, line, f"{cause}. Give each key one type, or leave it out with rt.Files(columns=...).")


def _joined(schema: pa.Schema, table: pa.Table) -> pa.Schema:
    found = pa.schema(list(_without_times(pa.struct(list(table.schema)))))
    return pa.unify_schemas([schema, found], promote_options="permissive")


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text for a time if all of it in one batch looks like one."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
