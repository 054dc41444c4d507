"""Finds an oversized string or binary value in a Parquet column chunk, before Arrow makes several copies of it.

A page's header is a struct in Thrift's compact protocol. parquet.thrift defines the field numbers used here.
"""

from typing import Any

import pyarrow as pa

_UNPACKED_SIZE, _STORED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3, 5, 7, 8
_ENCODING, _V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 2, 4, 5, 6, 7
_PLAIN = 0
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12
_CODECS = {"SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4_raw"}


def oversized_value(source: Any, chunk: Any, column: Any, limit: int) -> int:
    """Returns the length of a value over the limit, or 0. Only pages over the limit are decompressed."""
    place = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    left = chunk.total_uncompressed_size
    try:
        while left > limit:
            source.seek(place)
            header = _read_struct(source)
            start, size = source.tell(), header[_UNPACKED_SIZE]
            if min(size, header[_STORED_SIZE]) < 0:
                return 0
            if size > limit and (longest := _longest(_plain_values(source, header, chunk, column))) > limit:
                return longest
            place, left = start + header[_STORED_SIZE], left - size - (start - place)
    except (AttributeError, LookupError, OSError, OverflowError, RecursionError, TypeError, ValueError):
        # Arrow reads the chunk next, and reports any damage.
        pass
    return 0


def _plain_values(source: Any, header: dict[int, Any], chunk: Any, column: Any) -> memoryview:
    """Returns the page's length-prefixed values, or no bytes if the page isn't in the plain encoding."""
    first, second = header.get(_DATA_PAGE), header.get(_DATA_PAGE_V2, {})
    if _DICTIONARY_PAGE not in header and (first[_ENCODING] if first else second[_V2_ENCODING]) != _PLAIN:
        return memoryview(b"")
    levels = second.get(_V2_DEFINITION_BYTES, 0) + second.get(_V2_REPETITION_BYTES, 0)
    source.seek(levels, 1)
    content = source.read(header[_STORED_SIZE] - levels)
    if chunk.compression != "UNCOMPRESSED" and second.get(_V2_IS_COMPRESSED, True):
        content = pa.decompress(content, header[_UNPACKED_SIZE] - levels, _CODECS[chunk.compression])
    values = memoryview(content)
    for level in (column.max_repetition_level, column.max_definition_level) if first else ():
        values = values[4 + int.from_bytes(values[:4], "little") :] if level else values
    return values


def _longest(values: memoryview) -> int:
    longest = place = 0
    while len(values) - place > longest:
        length = int.from_bytes(values[place : place + 4], "little")
        if (place := place + 4 + length) > len(values):
            raise ValueError("a value runs past its page")
        longest = max(longest, length)
    return longest


def _read_struct(source: Any) -> dict[int, Any]:
    fields, number = dict[int, Any](), 0
    while mark := source.read(1)[0]:
        number, kind = number + (mark >> 4) if mark >> 4 else _read_signed(source), mark & 15
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _read_signed(source)
        elif kind == _STRUCT:
            fields[number] = _read_struct(source)
        elif kind == _BINARY:
            source.seek(_read_unsigned(source), 1)
        else:
            raise ValueError(f"no page header has a field of type {kind}")
    return fields


def _read_unsigned(source: Any) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = source.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number has no end")


def _read_signed(source: Any) -> int:
    value = _read_unsigned(source)
    return (value >> 1) ^ -(value & 1)
