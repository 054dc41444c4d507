"""Text in the encodings that people save it in, and files that have a row on each line."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.json
import xxhash

from raytrainer._data.formats.base import TABLE_BYTES, DataFile, skipping
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._errors import DataError

MOST_ROW_CHARACTERS = 1 << 26
_GUESSED = "cp1252"
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
]
_NO_TEXT = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1\x15|ARROW1\0|%PDF-")


def fault(entry: Entry, line: int, cause: str) -> DataError:
    return DataError(f"{entry}, line {line:,}: {cause}")


def too_long(entry: Entry, line: int) -> DataError:
    return fault(
        entry,
        line,
        f"the row is longer than the limit of {MOST_ROW_CHARACTERS >> 20} Mi characters. Look for a missing line "
        "break or an unclosed quote, or cut it into smaller rows.",
    )


def shown(value: str) -> str:
    return repr(value if len(value) <= 60 else f"{value[:57]}...")


class Text(NamedTuple):
    """A file's characters. Every kind of line break reads as a line feed."""

    entry: Entry
    encoding: str
    digest: str
    guessed: bool

    @classmethod
    def survey(cls, entry: Entry, stated: str | None) -> Self:
        encoding = _evident_encoding(entry, stated)
        decoded = _decode_whole(entry, encoding or "utf-8")
        guessed = bool(decoded.bad_line) and encoding is None and decoded.was_ascii
        if guessed:
            decoded = _decode_whole(entry, encoding := _GUESSED)
        if decoded.bad_line:
            raise fault(
                entry,
                decoded.bad_line,
                f"the bytes are not {encoding or 'utf-8, as the ones before them are'}. Replace the file if it is "
                "damaged or cut short, or state its encoding with rt.Files(encoding=...).",
            )
        return cls(entry, encoding or "utf-8", decoded.digest, guessed)

    def lines(self) -> Iterator[str]:
        with self.entry.open_plain() as source, io.TextIOWrapper(source, self.encoding) as text:
            for number, line in enumerate(iter(partial(text.readline, MOST_ROW_CHARACTERS + 1), ""), start=1):
                if len(line) > MOST_ROW_CHARACTERS:
                    raise too_long(self.entry, number)
                yield line.removeprefix("\ufeff")  # also where files were joined


class _Decoded(NamedTuple):
    digest: str = ""
    bad_line: int = 0
    was_ascii: bool = True


def _evident_encoding(entry: Entry, stated: str | None) -> str | None:
    with entry.open_plain() as source:
        start = source.read(4096)
    if _NO_TEXT.match(start):
        raise DataError(
            f"{entry} holds no text: it starts as a spreadsheet, an archive or another binary file does. Save it "
            "as CSV or Parquet, or state its format with rt.Files(format=...)."
        )
    even, odd = start[::2].count(0), start[1::2].count(0)
    unmarked = ("utf-16-be" if even > odd else "utf-16-le") if abs(even - odd) > len(start) // 8 else None
    return stated or next((name for mark, name in _MARKS if start.startswith(mark)), unmarked)


def _decode_whole(entry: Entry, encoding: str) -> _Decoded:
    decoder, digest = codecs.getincrementaldecoder(encoding)(), xxhash.xxh3_64()
    line, was_ascii, unbroken = 1, True, 0
    with entry.open_plain() as source:
        while True:
            chunk = source.read(TABLE_BYTES)
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                good = error.object[: error.start]
                # One stray byte in UTF-8 is damage, and reading it all as Windows-1252 would garble the rest.
                is_utf8 = not error.object.decode("utf-8", "ignore").isascii()
                return _Decoded(bad_line=line + good.count(b"\n"), was_ascii=was_ascii and not is_utf8)
            if "\0" in text:
                at = line + text.count("\n", 0, text.index("\0"))
                raise fault(
                    entry,
                    at,
                    "there is a NUL character. Replace the file if it is damaged, or state its "
                    "encoding with rt.Files(encoding=...).",
                )
            unbroken = 0 if "\n" in text or "\r" in text else unbroken + len(text)
            if unbroken > MOST_ROW_CHARACTERS:
                raise too_long(entry, line)
            digest.update(chunk)
            line, was_ascii = line + text.count("\n"), was_ascii and text.isascii()
            if not chunk:
                return _Decoded(digest.hexdigest())


@dataclass(frozen=True)
class TextFile(DataFile):
    text: Text

    def digest(self) -> str:
        return self.text.digest


def _filled_lines(text: Text) -> Iterator[list[tuple[int, str]]]:
    """The lines that aren't blank, with their numbers, a table's worth at a time."""
    batch, size = list[tuple[int, str]](), 0
    for number, line in enumerate(text.lines(), start=1):
        if line.strip():
            batch.append((number, line.removesuffix("\n")))
            if (size := size + len(line)) >= TABLE_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class LinesFile(TextFile):
    TITLE = "text"

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text, rows, size = Text.survey(entry, options.encoding), 0, 0
        for batch in _filled_lines(text):
            rows, size = rows + len(batch), size + sum(len(line) for _, line in batch)
        return cls(entry, pa.schema({"text": pa.string()}), (rows,), size, None, text)

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in skipping(skip, _filled_lines(self.text)):
            yield pa.table({"text": [line for _, line in batch]})


@dataclass(frozen=True)
class JsonLinesFile(TextFile):
    TITLE = "JSON Lines"

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text, schema, rows, size = Text.survey(entry, options.encoding), pa.schema([]), 0, 0
        for batch in _filled_lines(text):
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
        return cls(entry, schema, (rows,), size, None, text)

    @property
    def unread(self) -> Sequence[str]:
        first = _object_on(self.entry, *next(_filled_lines(self.text))[0])
        return [name for name in first if name not in self.schema.names]

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        for batch in skipping(skip, _filled_lines(self.text)):
            yield _parse(self.entry, batch, schema, columns)


def _parse(
    entry: Entry, batch: list[tuple[int, str]], schema: pa.Schema | None, columns: Sequence[str] | None
) -> pa.Table:
    try:
        table = _read_json([line for _, line in batch], schema)
        if table.num_rows == len(batch):
            return table.select([name for name in table.column_names if not columns or name in columns])
    except pa.ArrowException:
        pass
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
    return pyarrow.json.read_json(
        pa.BufferReader(content),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if schema else "infer"),
    )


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
