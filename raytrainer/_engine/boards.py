"""Shared memory for CPU workers on one machine. A message costs one copy, a third of loopback TCP's price.

Each worker writes to a file of its own, which its peers map. The files have no name in any folder, so they end
with their processes, and don't count against a container's small /dev/shm.
"""

import mmap
import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

_ALIGNMENT = 64


class Board:
    """It knows nothing of time: a worker may read a message once it was told of it, until the writer rewinds."""

    def __init__(self, rank: int, files: list[int]) -> None:
        self._rank, self._files, self._end = rank, files, 0
        self._maps = [torch.empty(0, dtype=torch.uint8) for _ in files]
        for file in files:
            weakref.finalize(self, os.close, file)

    @classmethod
    def connect(cls, rank: int, address: str, share: Callable[[Any], list[Any]]) -> Self | None:
        """All workers call it together. None unless each can open all the others' files."""
        name = f"raytrainer-{uuid.uuid4().hex}"
        own = _create(name)
        offers = share(None if own is None else (address, f"/proc/{os.getpid()}/fd/{own}", name))
        together = all(offer and offer[0] == address for offer in offers)
        opened = [own if peer == rank else _open(*offer[1:]) for peer, offer in enumerate(offers) if together]
        files = [file for file in opened or [own] if file is not None]
        board = cls(rank, files)  # first, since it closes them
        return board if all(share(len(files) == len(offers))) else None

    def rewind(self) -> None:
        self._end = 0

    def write(self, flat: torch.Tensor) -> int:
        """Returns where the message lies."""
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + flat.nbytes
        if self._end > len(self._maps[self._rank]):
            os.ftruncate(self._files[self._rank], 2 * self._end)  # pages cost nothing until they are touched
        self.read(self._rank, start, like=flat).copy_(flat)
        return start

    def read(self, writer: int, start: int, like: torch.Tensor) -> torch.Tensor:
        """A view, not a copy."""
        end = start + like.nbytes
        if end > len(self._maps[writer]):
            self._maps[writer] = torch.frombuffer(mmap.mmap(self._files[writer], 0), dtype=torch.uint8)
        return self._maps[writer][start:end].view(like.dtype)


def _create(name: str) -> int | None:
    if os.environ.get("RAYTRAINER_SHARED_MEMORY") == "0":
        return None
    try:
        return os.memfd_create(name)
    except (AttributeError, OSError):  # only Linux has it
        return None


def _open(path: str, name: str) -> int | None:
    """In another container, that path leads nowhere or to a stranger's file."""
    try:
        return os.open(path, os.O_RDWR) if name in os.readlink(path) else None
    except OSError:
        return None
