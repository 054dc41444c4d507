"""Shared memory for CPU workers on one machine. A message costs one copy, and no system call.

Each worker writes to a file of its own, which its peers map. The files have no name in any folder, so they end
with their processes, and don't count against a container's small /dev/shm.
"""

import ctypes
import mmap
import os
import sys
import weakref

import torch

from raytrainer._comm.unix_sockets import UnixSocketMesh

_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


def can_share_memory() -> bool:
    if sys.platform != "linux" or os.environ.get("RAYTRAINER_SHARED_MEMORY") == "0":
        return False
    try:
        os.close(_nameless_file())
    except (AttributeError, OSError):  # an old libc, or a sandbox
        return False
    return True


def _nameless_file() -> int:
    """Through libc, since conda's Python lacks `os.memfd_create`."""
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"raytrainer", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


class SharedMemoryBuffer:
    """It knows nothing of time: a message is its readers' from when they are told of it until its writer rewinds."""

    def __init__(self, rank: int, mesh: UnixSocketMesh) -> None:
        """All workers make one together."""
        self._rank, self._end = rank, 0
        self._files: dict[int, int] = {}
        for writer, file in mesh.trade(_nameless_file()):
            weakref.finalize(self, os.close, file)
            self._files[writer] = file
        self._maps = {writer: torch.empty(0, dtype=torch.uint8) for writer in self._files}

    def rewind(self) -> None:
        self._end = 0

    def write(self, flat: torch.Tensor) -> int:
        """Returns where the message lies."""
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + flat.nbytes
        if self._end > len(self._maps[self._rank]):
            os.ftruncate(self._files[self._rank], 2 * self._end)  # pages cost nothing until they are touched
        self.read(self._rank, start, flat.dtype, len(flat)).copy_(flat)
        return start

    def read(self, writer: int, start: int, dtype: torch.dtype, numel: int) -> torch.Tensor:
        """A view, not a copy."""
        end = start + numel * dtype.itemsize
        if end > len(self._maps[writer]):
            self._maps[writer] = torch.frombuffer(mmap.mmap(self._files[writer], 0), dtype=torch.uint8)
        return self._maps[writer][start:end].view(dtype)
