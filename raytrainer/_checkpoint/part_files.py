"""Reads and verifies tensors' bytes from a checkpoint's part files, a bounded batch at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from raytrainer._checkpoint.header import Extent
from raytrainer._core.errors import DamagedError
from raytrainer._core.storage import Location

_PARALLEL_READS = 8
_BATCH_BYTES = 64 << 20
# A larger tensor is read in blocks, so that it keeps all the threads busy even when it is alone in its batch.
_BLOCK_BYTES = 8 << 20


def checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def check_checksum(found: str, stated: str, file: Location) -> None:
    if found != stated:
        raise DamagedError(f"{file} fails its checksum")


class _Block(NamedTuple):
    part: int
    start: int
    target: memoryview


class PartFiles:
    """The part files in a checkpoint's folder, with what its manifest records of them."""

    def __init__(self, folder: Location, records: Sequence[Mapping[str, Any]]) -> None:
        self._folder, self._records = folder, records

    def read(self, extents: Sequence[Extent]) -> Iterator[np.ndarray]:
        """Yield each extent's bytes. It reads ahead by one batch, and keeps nothing that it has yielded."""
        for extent in extents:
            if not 0 <= extent.start <= extent.stop <= self._records[extent.part]["bytes"]:
                raise DamagedError(f"{self._file(extent.part)} lacks bytes that are said to be in it")
        for batch in _batches(extents):
            contents = deque(self._read_batch(batch))
            while contents:
                yield contents.popleft()

    def _read_batch(self, extents: Sequence[Extent]) -> list[np.ndarray]:
        contents = [np.empty(extent.size, np.uint8) for extent in extents]
        blocks = [
            _Block(extent.part, extent.start + offset, content.data[offset : offset + _BLOCK_BYTES])
            for extent, content in zip(extents, contents, strict=True)
            for offset in range(0, extent.size, _BLOCK_BYTES)
        ]
        blocks.sort(key=lambda block: (block.part, block.start))  # A thread then opens few files.
        length = max(1, -(-len(blocks) // _PARALLEL_READS))
        shares = [blocks[start : start + length] for start in range(0, len(blocks), length)]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            list(pool.map(lambda share: self._folder.retrying("read", lambda: self._fill(share)), shares))
        for extent, content in zip(extents, contents, strict=True):
            if extent.size:
                check_checksum(checksum(content), self._stated_checksum(extent), self._file(extent.part))
        return contents

    def _fill(self, blocks: Sequence[_Block]) -> None:
        """Each thread opens its own files, since not every filesystem's can be shared."""
        for part, in_part in groupby(blocks, lambda block: block.part):
            with self._file(part).open() as file:
                for block in in_part:
                    if self._read_block(file, block) != len(block.target):
                        raise DamagedError(f"{self._file(part)} is cut short")

    def _read_block(self, file: pa.NativeFile, block: _Block) -> int:
        if self._folder.is_local:
            file.seek(block.start)
            return file.readinto(block.target)
        # This costs a copy, but some fsspec clients give all threads one file, whose position they would share.
        content = file.read_at(len(block.target), block.start)
        block.target[: len(content)] = content
        return len(content)

    def _stated_checksum(self, extent: Extent) -> Any:
        record = self._records[extent.part]
        return (
            record["tensor_checksums"].get(str(extent.start)) if extent.start else record["header_checksum"]
        )

    def _file(self, part: int) -> Location:
        return self._folder / self._records[part]["name"]


def _batches(extents: Iterable[Extent]) -> list[list[Extent]]:
    """Group consecutive extents up to `_BATCH_BYTES`. A larger one is alone, since a checksum covers it whole."""
    batches: list[list[Extent]] = []
    room = -1
    for extent in extents:
        if extent.size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(extent)
        room -= extent.size
    return batches
