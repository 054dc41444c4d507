"""Reads a file as decoded text. The CSV, JSON and plain text formats build on this."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import TABLE_BYTES, DataFile
from raytrainer._data.formats.encoding import detect_encoding
from raytrainer._data.formats.limits import MAX_ROW_CHARACTERS
from raytrainer._data.formats.line_errors import row_too_long


class Text(NamedTuple):
    """A text file whose encoding is known. Every kind of line break is read as a line feed."""

    entry: FileEntry
    encoding: str
    digest: str
    """A hash of all the file's bytes, after decompression."""
    is_fallback: bool
    """Whether the file is read as Windows-1252 only because it isn't valid UTF-8."""

    @classmethod
    def scan(cls, entry: FileEntry, stated: str | None, rows_are_lines: bool = True) -> Self:
        return cls(entry, *detect_encoding(entry, stated, rows_are_lines))

    def lines(self) -> Iterator[str]:
        with self.entry.open_decompressed() as source, io.TextIOWrapper(source, self.encoding) as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise row_too_long(self.entry, number)
                # Concatenated files may have a byte order mark on any line.
                yield line.removeprefix("\ufeff")

    def chunks(self) -> Iterator[str]:
        with self.entry.open_decompressed() as source, io.TextIOWrapper(source, self.encoding) as text:
            yield text.read(TABLE_BYTES).removeprefix("\ufeff")
            yield from iter(partial(text.read, TABLE_BYTES), "")


@dataclass(frozen=True)
class TextFile(DataFile):
    """The base class of the formats that are stored as text."""

    text: Text

    def digest(self) -> str:
        return self.text.digest


def nonblank_lines(text: Text) -> Iterator[list[tuple[int, str]]]:
    """Yields batches of the lines that aren't blank, each with its line number."""
    numbered = enumerate(text.lines(), start=1)
    return batched((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def batched(rows: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    """Groups numbered rows into batches of about `TABLE_BYTES`."""
    batch, size = list[tuple[int, str]](), 0
    for row in rows:
        batch.append(row)
        if (size := size + len(row[1]) + 1) >= TABLE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
