"""Reads the decompressed sizes of an Arrow file's batches from their headers, which pyarrow doesn't expose.

The headers are flatbuffers. Arrow's Message.fbs and File.fbs define the field numbers used here.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_MESSAGE_HEADER, _DICTIONARY_DATA = 2, 1
_BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3
# A file ends with the footer's length and the magic string.
_TRAILER_BYTES = 10


@dataclass(frozen=True)
class _Table:
    """A read-only view of one table in a flatbuffer."""

    content: bytes
    start: int

    @classmethod
    def root(cls, content: bytes) -> "_Table":
        return cls(content, _number("I", content, 0))

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def table(self, field: int) -> "_Table":
        return _Table(self.content, self._target(field))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self._target(field)
        size = _number("I", self.content, start) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self.content[start + 4 : start + 4 + size]))

    def _target(self, field: int) -> int:
        place = self.start + self._offset(field)
        return place + _number("I", self.content, place)

    def _offset(self, field: int) -> int:
        offsets, slot = self.start - _number("i", self.content, self.start), 4 + 2 * field
        return _number("H", self.content, offsets + slot) if slot < _number("H", self.content, offsets) else 0


def compressed_batches(source: Any, is_file_format: bool) -> Iterator[tuple[int, int]]:
    """Yields the row count and decompressed size of each batch and dictionary, up to the first uncompressed one."""
    try:
        for message in (
            _messages_of_file(source) if is_file_format else pa.ipc.MessageReader.open_stream(source)
        ):
            if message.type not in ("dictionary", "record batch"):
                continue
            header = _Table.root(message.metadata.to_pybytes()).table(_MESSAGE_HEADER)
            batch = header.table(_DICTIONARY_DATA) if message.type == "dictionary" else header
            if not batch.has(_BATCH_COMPRESSION):
                return
            # Each buffer starts with its decompressed length, or with -1 if it isn't compressed.
            buffers, nodes = batch.structs(_BATCH_BUFFERS, "<qq"), batch.structs(_BATCH_NODES, "<qq")
            size = sum(
                max(length, _number("q", message.body, start)) for start, length in buffers if length > 0
            )
            yield nodes[0][0] if nodes else 0, size
    except (EOFError, OverflowError, TypeError, ValueError, struct.error) as error:
        raise OSError(f"a batch's header is damaged ({error})") from None


def _messages_of_file(source: Any) -> Iterator[pa.ipc.Message]:
    source.seek(-_TRAILER_BYTES, 2)
    length = _number("i", source.read(4), 0)
    source.seek(-_TRAILER_BYTES - length, 2)
    footer = _Table.root(source.read(length))
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for start, _, _ in footer.structs(field, "<qi4xq"):
            source.seek(start)
            yield pa.ipc.read_message(source)


def _number(code: str, content: Any, place: int) -> int:
    return struct.unpack_from(f"<{code}", content, place)[0]
