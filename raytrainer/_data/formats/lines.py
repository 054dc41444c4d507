"""Reads plain text files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import skip_rows
from raytrainer._data.formats.text import Text, TextFile, nonblank_lines
from raytrainer._data.options import Options


@dataclass(frozen=True)
class LinesFile(TextFile):
    """A plain text file, in which each line that isn't blank is a row of the column `text`."""

    TITLE = "text"

    @classmethod
    def scan(cls, entry: FileEntry, options: Options) -> Self:
        text, rows, size = Text.scan(entry, options.encoding), 0, 0
        for batch in nonblank_lines(text):
            rows, size = rows + len(batch), size + sum(len(line) for _, line in batch)
        return cls(entry, pa.schema({"text": pa.string()}), (rows,), size, None, text)

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in skip_rows(skip, nonblank_lines(self.text)):
            yield pa.table({"text": [line for _, line in batch]})
