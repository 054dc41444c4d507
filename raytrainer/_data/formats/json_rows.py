"""Cuts JSON text into rows: a line each in JSON Lines, and an element each in a file that is one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from raytrainer._core.errors import DataError
from raytrainer._data.formats.base import TABLE_BYTES
from raytrainer._data.formats.limits import MAX_DEPTH
from raytrainer._data.formats.text import (
    MOST_ROW_CHARACTERS,
    Text,
    batched,
    fault,
    filled_lines,
    shown,
    too_long,
)
from raytrainer._data.listing import Entry

Row = tuple[int, str]
"""Its first line's number, and its JSON text."""

ONE_OBJECT_A_ROW = (
    "Write one object on each line, or one array of objects. `jq -c '.data[]'` takes the rows out of a document "
    "that has them under the key data."
)
_SPACE = re.compile(r"[ \t\n]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def json_rows(text: Text) -> Iterator[list[Row]]:
    """A table's worth at a time."""
    return batched(_Array(text).rows()) if is_array(text) else filled_lines(text)


def is_array(text: Text) -> bool:
    return next(filter(None, map(str.lstrip, text.chunks())), "").startswith("[")


def parse_row(entry: Entry, line: int, content: str) -> dict[str, Any]:
    try:
        row = json.loads(content)
    except RecursionError:
        raise too_deep(entry, line) from None
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise _no_object(entry, line, content)
    return row


def too_deep(entry: Entry, line: int) -> DataError:
    cause = f"lists and objects are nested deeper than the limit of {MAX_DEPTH} levels"
    return fault(entry, line, f"{cause}. Flatten the value, or write it as text.")


def _no_object(entry: Entry, line: int, content: str) -> DataError:
    cause = f"{shown(content)} is no whole JSON object. Replace the file if it is cut short."
    return fault(entry, line, f"{cause} {ONE_OBJECT_A_ROW}")


class _Array:
    """Reads an array's elements one by one, since the json module would hold the whole file."""

    def __init__(self, text: Text) -> None:
        self._entry, self._chunks, self._decoder = text.entry, text.chunks(), json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        self._take_mark("[")
        mark = self._take_mark("]") if self._peek() == "]" else ","
        while mark == ",":
            yield self._take_object()
            mark = self._take_mark(",]")
        if self._peek():
            raise fault(self._entry, self._line, f"the file goes on after its array. {ONE_OBJECT_A_ROW}")

    def _take_mark(self, allowed: str) -> str:
        if not (mark := self._peek()) or mark not in allowed:
            found = shown(self._buffer[self._at :]) if mark else "the file's end"
            cause = f"the array needs {' or '.join(map(repr, allowed))} before {found}"
            raise fault(self._entry, self._line, f"{cause}. Mend it, or replace the file if it is cut short.")
        self._advance(self._at + 1)
        return mark

    def _take_object(self) -> Row:
        if self._peek() == "]":
            raise fault(self._entry, self._line, "the array has a comma after its last object. Remove it.")
        if self._peek() != "{":
            raise _no_object(self._entry, self._line, self._buffer[self._at :])
        while (stop := self._end_of_object()) is None:
            if (held := len(self._buffer) - self._at) > MOST_ROW_CHARACTERS:
                raise too_long(self._entry, self._line)
            if not self._read(min(held, MOST_ROW_CHARACTERS - held + 1)):  # doubling keeps the time linear
                raise _no_object(self._entry, self._line, self._buffer[self._at :])
        if stop - self._at > MOST_ROW_CHARACTERS:
            raise too_long(self._entry, self._line)
        row = self._line, self._buffer[self._at : stop].replace("\n", " ")
        self._advance(stop)
        return row

    def _end_of_object(self) -> int | None:
        """None if it may go on past the buffer."""
        try:
            return self._decoder.raw_decode(self._buffer, self._at)[1]
        except RecursionError:
            raise too_deep(self._entry, self._line) from None
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= _LONGEST_TOKEN:
                return None
            self._advance(error.pos)
            cause = f"{shown(self._buffer[self._at :])} is no valid JSON ({error.msg}). Mend it."
            raise fault(self._entry, self._line, cause) from None
        except ValueError:  # a number with thousands of digits
            raise _no_object(self._entry, self._line, self._buffer[self._at :]) from None

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read(TABLE_BYTES):
                return self._buffer[self._at : self._at + 1]

    def _advance(self, stop: int) -> None:
        self._line, self._at = self._line + self._buffer.count("\n", self._at, stop), stop

    def _read(self, wanted: int) -> bool:
        """Whether there was more to read."""
        parts, size = [self._buffer[self._at :]], 0
        while size < wanted and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        self._buffer, self._at = "".join(parts), 0
        return size > 0
