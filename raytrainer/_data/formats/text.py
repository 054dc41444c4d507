"""Text in the encodings that people save it in, and files that have a row on each line."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import pyarrow as pa
import xxhash

from raytrainer._core.errors import DataError
from raytrainer._data.formats.base import TABLE_BYTES, DataFile, skipping
from raytrainer._data.formats.limits import unpacked_chunks
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options

MOST_ROW_CHARACTERS = 1 << 26
_GUESSED = "cp1252"
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
]
_NO_TEXT = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1\x15|ARROW1\0|%PDF-|BZh\d1AY|\xfd7zXZ")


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
    def survey(cls, entry: Entry, stated: str | None, rows_are_lines: bool = True) -> Self:
        encoding = _evident_encoding(entry, stated)
        decoded = _decode_whole(entry, encoding or "utf-8", rows_are_lines)
        guessed = bool(decoded.bad_line) and encoding is None and not decoded.mostly_utf8
        if guessed:
            decoded = _decode_whole(entry, encoding := _GUESSED, rows_are_lines)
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

    def chunks(self) -> Iterator[str]:
        with self.entry.open_plain() as source, io.TextIOWrapper(source, self.encoding) as text:
            yield text.read(TABLE_BYTES).removeprefix("\ufeff")
            yield from iter(partial(text.read, TABLE_BYTES), "")


class _Decoded(NamedTuple):
    digest: str = ""
    bad_line: int = 0
    mostly_utf8: bool = False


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


def _decode_whole(entry: Entry, encoding: str, rows_are_lines: bool) -> _Decoded:
    decoder, digest = codecs.getincrementaldecoder(encoding)(), xxhash.xxh3_64()
    line, accents, unbroken = 1, 0, 0
    for chunk in chain(unpacked_chunks(entry), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            good = error.object[: error.start]
            # A stray byte in UTF-8 is damage, and reading it all as Windows-1252 would garble the rest.
            loosely = error.object.decode("utf-8", "replace")
            mostly_utf8 = accents + _count_accents(loosely) >= 2 * loosely.count("\ufffd")
            return _Decoded(bad_line=line + good.count(b"\n"), mostly_utf8=mostly_utf8)
        if "\0" in text:
            at = line + text.count("\n", 0, text.index("\0"))
            raise fault(
                entry,
                at,
                "there is a NUL character. Replace the file if it is damaged, or state its "
                "encoding with rt.Files(encoding=...).",
            )
        unbroken = 0 if "\n" in text or "\r" in text else unbroken + len(text)
        if rows_are_lines and unbroken > MOST_ROW_CHARACTERS:
            raise too_long(entry, line)
        digest.update(chunk)
        line, accents = line + text.count("\n"), accents + _count_accents(text)
    return _Decoded(digest.hexdigest())


def _count_accents(text: str) -> int:
    return 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))


@dataclass(frozen=True)
class TextFile(DataFile):
    text: Text

    def digest(self) -> str:
        return self.text.digest


def filled_lines(text: Text) -> Iterator[list[tuple[int, str]]]:
    """The lines that aren't blank, with their numbers, a table's worth at a time."""
    numbered = enumerate(text.lines(), start=1)
    return batched((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def batched(rows: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    batch, size = list[tuple[int, str]](), 0
    for row in rows:
        batch.append(row)
        if (size := size + len(row[1]) + 1) >= TABLE_BYTES:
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
        for batch in filled_lines(text):
            rows, size = rows + len(batch), size + sum(len(line) for _, line in batch)
        return cls(entry, pa.schema({"text": pa.string()}), (rows,), size, None, text)

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in skipping(skip, filled_lines(self.text)):
            yield pa.table({"text": [line for _, line in batch]})
