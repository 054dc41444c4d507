"""The GPU that tests/gpu runs on: a real one if there is any, and else the simulated one."""

import importlib
import os
import warnings
from contextlib import contextmanager

import pytest
import torch

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # bitwise runs share this process with earlier tests
SIMULATED = not torch.cuda.is_available()
simulation = importlib.import_module("simulated_gpu") if SIMULATED else None
DEVICE = torch.device(simulation.runtime.TYPE if SIMULATED else "cuda")
WORKERS = 3

needs_simulation = pytest.mark.skipif(not SIMULATED, reason="only the simulated GPU can do this")


def set_up_worker(number):
    if SIMULATED:
        return
    torch.cuda.set_device(number % torch.cuda.device_count())
    # NCCL lets ranks share a GPU if it takes them for separate machines.
    if torch.cuda.device_count() < WORKERS:
        os.environ.update(NCCL_HOSTID=f"worker-{number}", NCCL_IB_DISABLE="1")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"


@contextmanager
def counting_waits(counts):
    """Appends how often the host waited for the GPU inside."""
    if SIMULATED:
        before = simulation.runtime.gpu.host_waits
        yield
        counts.append(simulation.runtime.gpu.host_waits - before)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("called a synchronizing" in str(each.message) for each in caught))
