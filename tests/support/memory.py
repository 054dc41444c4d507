"""Memory limits for worker processes, and the estimate for a task."""

import ctypes
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import torch

from raytrainer._engine.memory.estimate import MemoryEstimate
from raytrainer._engine.optim.named import read_optimizers
from raytrainer._worker import host_memory

_M_MMAP_THRESHOLD = -3


def estimate_of(task, optimize, device="cpu", **options):
    optimizers = read_optimizers(task.configure_optimizers(10))
    return MemoryEstimate(task, optimizers, torch.device(device), optimize=optimize, **options)


def least_for(task, optimize, workers, **options):
    """The smallest limit for each worker under which this many pass the check."""
    estimate = estimate_of(task, optimize, **options)
    return max(bounds["host"] for bounds in estimate.lower_bounds(workers, estimate.trainable))


def limit_data(more):
    """Give this process a real RLIMIT_DATA, of `more` bytes above what it uses now."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)  # so that freed tensors stop counting at once
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + more, resource.RLIM_INFINITY))


def report_capacity(size, *, shared=False):
    """Have this process report a limit that nothing enforces: its node's, or else its own."""
    capacity = host_memory.Capacity(*(("node", "node") if shared else ("RLIMIT_DATA", None)), size)
    host_memory.capacities = lambda: [capacity]


@contextmanager
def changed(pool, numbers, change):
    """Calls `change` in these worker processes. They are started anew afterwards."""
    pool.ask(dict.fromkeys(numbers, lambda _: change()))
    try:
        yield
    finally:
        for number in numbers:
            pool.replace(number)
