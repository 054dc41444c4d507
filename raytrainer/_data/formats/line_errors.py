"""Errors that point at a line of a text file."""

from raytrainer._core.errors import DataError
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats import limits


def line_error(entry: FileEntry, line: int, cause: str) -> DataError:
    return DataError(f"{entry}, line {line:,}: {cause}")


def row_too_long(entry: FileEntry, line: int) -> DataError:
    return line_error(
        entry,
        line,
        f"the row is longer than the limit of {limits.MAX_ROW_CHARACTERS >> 20} Mi characters. Look for a missing line "
        "break or an unclosed quote, or cut it into smaller rows.",
    )


def abbreviate(value: str) -> str:
    """Quotes a value for an error message, and shortens it if it is long."""
    return repr(value if len(value) <= 60 else f"{value[:57]}...")
