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
        os.close(_create_memfd())
    except (AttributeError, OSError):  # An old libc or a sandbox may lack memfd_create.
        return False
    return True


def _create_memfd() -> int:
    """Create an anonymous in-memory file. This calls libc, since conda's Python lacks `os.memfd_create`."""
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"raytrainer", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


class SharedMemoryBuffer:
    """Shared memory in which each worker writes to its own region and reads those of its peers.

    It has no locks: the caller must not rewind it while a peer is reading.
    """

    def __init__(self, rank: int, mesh: UnixSocketMesh) -> None:
        """All workers must construct the buffer together."""
        self._rank, self._end = rank, 0
        self._files: dict[int, int] = {}
        for writer, file in mesh.trade(_create_memfd()):
            weakref.finalize(self, os.close, file)
            self._files[writer] = file
        self._maps = {writer: torch.empty(0, dtype=torch.uint8) for writer in self._files}

    def rewind(self) -> None:
        self._end = 0

    def write(self, flat: torch.Tensor) -> int:
        """Append a flat tensor to this worker's region, and return its byte offset."""
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + flat.nbytes
        if self._end > len(self._maps[self._rank]):
            os.ftruncate(self._files[self._rank], 2 * self._end)  # Untouched pages cost no memory.
        self.read(self._rank, start, flat.dtype, len(flat)).copy_(flat)
        return start

    def read(self, writer: int, start: int, dtype: torch.dtype, numel: int) -> torch.Tensor:
        """Return a view of the tensor that `writer` wrote at the byte offset `start`."""
        end = start + numel * dtype.itemsize
        if end > len(self._maps[writer]):
            self._maps[writer] = torch.frombuffer(mmap.mmap(self._files[writer], 0), dtype=torch.uint8)
        return self._maps[writer][start:end].view(dtype)
