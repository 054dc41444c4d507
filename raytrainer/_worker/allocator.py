"""Tells glibc what to do with the memory that a worker frees. A threshold from the environment takes precedence."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc returns each step's gradients to the kernel, and the next step pays a fault for every page."""
    _configure(
        {
            _M_MMAP_THRESHOLD: 32 << 20,  # glibc allows no more.
            _M_TRIM_THRESHOLD: 1 << 30,
            _M_TOP_PAD: 64 << 20,  # glibc unmaps a thread's 64 MiB heaps unless the padding is as large.
        }
    )


def unmap_freed_memory() -> None:
    """glibc's heap fragments until it is as large as all gradients, even if only a few exist at a time."""
    _configure({_M_MMAP_THRESHOLD: 128 << 10})


def _configure(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
