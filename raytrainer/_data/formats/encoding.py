"""Detects the encoding of a CSV, JSON or text file."""

import codecs
import json
import re
from itertools import chain
from typing import NamedTuple

import xxhash

from raytrainer._core.errors import DataError
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.limits import MAX_ROW_CHARACTERS, decompressed_chunks
from raytrainer._data.formats.line_errors import line_error, row_too_long

_FALLBACK = "cp1252"
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_BINARY_MAGIC = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1\x15|ARROW1\0|%PDF-|BZh\d1AY|\xfd7zXZ")


def detect_encoding(entry: FileEntry, stated: str | None, rows_are_lines: bool) -> tuple[str, str, bool]:
    """Returns the file's encoding, a hash of its bytes, and whether the encoding is only the fallback.

    The encoding is the stated one, else the one that the first bytes show, else UTF-8, else Windows-1252. The
    whole file is decoded once, so that a bad byte is reported with its line before training starts.
    """
    encoding = _encoding_from_first_bytes(entry, stated)
    decoded = _decode_whole(entry, encoding or "utf-8", rows_are_lines)
    is_fallback = bool(decoded.bad_line) and encoding is None and not decoded.mostly_utf8
    if is_fallback:
        decoded = _decode_whole(entry, encoding := _FALLBACK, rows_are_lines)
    if decoded.bad_line:
        raise line_error(
            entry,
            decoded.bad_line,
            f"the bytes are not {encoding or 'utf-8, as the ones before them are'}. Replace the file if it is "
            "damaged or cut short, or state its encoding with rt.Files(encoding=...).",
        )
    return encoding or "utf-8", decoded.digest, is_fallback


class _Decoded(NamedTuple):
    """The result of decoding a whole file: its hash, or the first line that failed."""

    digest: str = ""
    bad_line: int = 0
    mostly_utf8: bool = False


def _encoding_from_first_bytes(entry: FileEntry, stated: str | None) -> str | None:
    """Returns the stated encoding, or the one that a byte order mark or UTF-16's zero bytes show."""
    with entry.open_decompressed() as source:
        start = source.read(4096)
    if _BINARY_MAGIC.match(start):
        raise DataError(
            f"{entry} holds no text: it starts as a spreadsheet, an archive or another binary file does. Save it "
            "as CSV or Parquet, or state its format with rt.Files(format=...)."
        )
    if stated:
        return stated
    if (marked := json.detect_encoding(start)) in _WITH_BYTE_ORDER_MARK:
        return marked
    # Without a mark, `json` looks at only four bytes and assumes that they are ASCII, which a CSV's need not be.
    even, odd = start[::2].count(0), start[1::2].count(0)
    return ("utf-16-be" if even > odd else "utf-16-le") if abs(even - odd) > len(start) // 8 else None


def _decode_whole(entry: FileEntry, encoding: str, rows_are_lines: bool) -> _Decoded:
    decoder, digest = codecs.getincrementaldecoder(encoding)(), xxhash.xxh3_64()
    line, non_ascii, unbroken = 1, 0, 0
    for chunk in chain(decompressed_chunks(entry), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            good = error.object[: error.start]
            # A stray byte in a UTF-8 file is damage. Falling back to Windows-1252 would garble the rest.
            loosely = error.object.decode("utf-8", "replace")
            mostly_utf8 = non_ascii + _count_non_ascii(loosely) >= 2 * loosely.count("\ufffd")
            return _Decoded(bad_line=line + good.count(b"\n"), mostly_utf8=mostly_utf8)
        if "\0" in text:
            at = line + text.count("\n", 0, text.index("\0"))
            raise line_error(
                entry,
                at,
                "there is a NUL character. Replace the file if it is damaged, or state its "
                "encoding with rt.Files(encoding=...).",
            )
        unbroken = 0 if "\n" in text or "\r" in text else unbroken + len(text)
        if rows_are_lines and unbroken > MAX_ROW_CHARACTERS:
            raise row_too_long(entry, line)
        digest.update(chunk)
        line, non_ascii = line + text.count("\n"), non_ascii + _count_non_ascii(text)
    return _Decoded(digest.hexdigest())


def _count_non_ascii(text: str) -> int:
    return 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))
