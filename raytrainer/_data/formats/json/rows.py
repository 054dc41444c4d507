"""Splits JSON text into rows: the lines of a JSON Lines file, or the elements of one top-level array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from raytrainer._core.errors import DataError
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import TABLE_BYTES
from raytrainer._data.formats.limits import MAX_DEPTH, MAX_ROW_CHARACTERS
from raytrainer._data.formats.line_errors import abbreviate, line_error, row_too_long
from raytrainer._data.formats.text import Text, batched, nonblank_lines

Row = tuple[int, str]
"""The number of the line where a row starts, and its JSON text."""

ONE_OBJECT_A_ROW = (
    "Write one object on each line, or one array of objects. `jq -c '.data[]'` takes the rows out of a document "
    "that has them under the key data."
)
_SPACE = re.compile(r"[ \t\n]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def json_rows(text: Text) -> Iterator[list[Row]]:
    """Yields batches of the file's rows."""
    return batched(_ArrayReader(text).rows()) if is_array(text) else nonblank_lines(text)


def is_array(text: Text) -> bool:
    return next(filter(None, map(str.lstrip, text.chunks())), "").startswith("[")


def parse_row(entry: FileEntry, line: int, content: str) -> dict[str, Any]:
    try:
        row = json.loads(content)
    except RecursionError:
        raise too_deep(entry, line) from None
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise _no_object(entry, line, content)
    return row


def too_deep(entry: FileEntry, line: int) -> DataError:
    cause = f"lists and objects are nested deeper than the limit of {MAX_DEPTH} levels"
    return line_error(entry, line, f"{cause}. Flatten the value, or write it as text.")


def _no_object(entry: FileEntry, line: int, content: str) -> DataError:
    cause = f"{abbreviate(content)} is no whole JSON object. Replace the file if it is cut short."
    return line_error(entry, line, f"{cause} {ONE_OBJECT_A_ROW}")


class _ArrayReader:
    """Reads a top-level array one element at a time, since the json module would load the whole file."""

    def __init__(self, text: Text) -> None:
        self._entry, self._chunks, self._decoder = text.entry, text.chunks(), json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        self._take_punctuation("[")
        mark = self._take_punctuation("]") if self._peek() == "]" else ","
        while mark == ",":
            yield self._take_object()
            mark = self._take_punctuation(",]")
        if self._peek():
            raise line_error(self._entry, self._line, f"the file goes on after its array. {ONE_OBJECT_A_ROW}")

    def _take_punctuation(self, allowed: str) -> str:
        if not (mark := self._peek()) or mark not in allowed:
            found = abbreviate(self._buffer[self._at :]) if mark else "the file's end"
            cause = f"the array needs {' or '.join(map(repr, allowed))} before {found}"
            raise line_error(
                self._entry, self._line, f"{cause}. Mend it, or replace the file if it is cut short."
            )
        self._advance(self._at + 1)
        return mark

    def _take_object(self) -> Row:
        if self._peek() == "]":
            raise line_error(
                self._entry, self._line, "the array has a comma after its last object. Remove it."
            )
        if self._peek() != "{":
            raise _no_object(self._entry, self._line, self._buffer[self._at :])
        while (stop := self._end_of_object()) is None:
            if (held := len(self._buffer) - self._at) > MAX_ROW_CHARACTERS:
                raise row_too_long(self._entry, self._line)
            # Doubling the buffer keeps the total parsing time linear.
            if not self._read(min(held, MAX_ROW_CHARACTERS - held + 1)):
                raise _no_object(self._entry, self._line, self._buffer[self._at :])
        if stop - self._at > MAX_ROW_CHARACTERS:
            raise row_too_long(self._entry, self._line)
        row = self._line, self._buffer[self._at : stop].replace("\n", " ")
        self._advance(stop)
        return row

    def _end_of_object(self) -> int | None:
        """Returns where the current object ends, or None if it may continue past the buffer."""
        try:
            return self._decoder.raw_decode(self._buffer, self._at)[1]
        except RecursionError:
            raise too_deep(self._entry, self._line) from None
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= _LONGEST_TOKEN:
                return None
            self._advance(error.pos)
            cause = f"{abbreviate(self._buffer[self._at :])} is no valid JSON ({error.msg}). Mend it."
            raise line_error(self._entry, self._line, cause) from None
        except ValueError:
            # Python refuses to parse an integer that has thousands of digits.
            raise _no_object(self._entry, self._line, self._buffer[self._at :]) from None

    def _peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read(TABLE_BYTES):
                return self._buffer[self._at : self._at + 1]

    def _advance(self, stop: int) -> None:
        self._line, self._at = self._line + self._buffer.count("\n", self._at, stop), stop

    def _read(self, wanted: int) -> bool:
        """Adds at least `wanted` characters to the buffer if it can, and returns whether it added any."""
        parts, size = [self._buffer[self._at :]], 0
        while size < wanted and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        self._buffer, self._at = "".join(parts), 0
        return size > 0
