"""Chooses a worker's device, seeds it and measures its memory."""

import random
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from raytrainer._core.errors import DeviceLostError, MissingDeviceError
from raytrainer._core.numerics import Determinism
from raytrainer._core.seeds import derive_seed, seed_generators

# All other code reaches a GPU through `torch.accelerator`, so this is the one name that ties it to CUDA.
GPU_TYPE = "cuda"


def is_gpu(device: torch.device) -> bool:
    """Return whether the device has streams and communicates over NCCL. Apple's MPS does neither."""
    return device.type == GPU_TYPE


def choose_device(wanted: str) -> torch.device:
    """Return the requested device. "auto" means CUDA if available, else MPS, else the CPU."""
    gpus = torch.get_device_module(GPU_TYPE)
    available = {"cuda": gpus.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(filter(available.get, available)) if wanted == "auto" else wanted)
    if not available[device.type] or (device.index or 0) >= max(1, gpus.device_count()):
        raise MissingDeviceError(
            f"Cluster.device is {wanted!r}, but torch {torch.__version__} finds no such device here. "
            "Use device='cpu', or a machine and a torch build that have it."
        )
    if device.type != "cuda":
        return device
    try:
        return torch.device(GPU_TYPE, gpus.current_device() if device.index is None else device.index)
    except RuntimeError as error:  # This is the first call that initializes CUDA.
        raise DeviceLostError.of(error) from None


def reseed(device: torch.device, *position: int | str) -> None:
    """Seed torch, NumPy and `random` from a position in the run, such as a seed and a step."""
    seed = derive_seed(*position)
    seed_generators(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes that torch has allocated on a GPU, or else the process's peak resident memory."""
    if is_gpu(device):
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gpu_capacity(device: torch.device) -> int | None:
    """Return the most bytes that torch may allocate on a GPU, or None if that isn't known."""
    gpus = torch.get_device_module(GPU_TYPE)
    try:
        fraction = gpus.get_per_process_memory_fraction(device)
    except RuntimeError:  # A custom allocator can't tell, and may page to host memory.
        return None
    return int(gpus.get_device_properties(device).total_memory * fraction)


@contextmanager
def borrowed_process(device: torch.device) -> Iterator[None]:
    """Let a worker run in the caller's process, then restore its RNG states, thread count and kernel settings."""
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.random.fork_rng([device] if is_gpu(device) else [], device_type=GPU_TYPE))
        stack.enter_context(torch.enable_grad())
        if is_gpu(device):
            stack.enter_context(torch.accelerator.device_index(device.index))
            stack.callback(Determinism.current().adopt)
        yield
