"""A worker's device, and the process-wide torch state that decides what it computes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from raytrainer._errors import ConfigError
from raytrainer._seeds import derive_seed, seed_generators


def choose_device(wanted: str) -> torch.device:
    """The device asked for, else CUDA, else MPS, else the CPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(filter(available.get, available)) if wanted == "auto" else wanted)
    if not available[device.type] or (device.index or 0) >= max(1, torch.cuda.device_count()):
        raise ConfigError(
            f"Cluster.device is {wanted!r}, but torch {torch.__version__} finds no such device here. "
            "Use device='cpu', or a machine and a torch build that have it."
        )
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def reseed(device: torch.device, *place: int | str) -> None:
    """Seed torch, NumPy and `random`."""
    seed = derive_seed(*place)
    seed_generators(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def borrowed_process(device: torch.device) -> Iterator[None]:
    """Lend the caller's process to a worker, and give its generators and threads back unchanged."""
    numpy_state, python_state, threads = np.random.get_state(), random.getstate(), torch.get_num_threads()
    gpus = [device] if device.type == "cuda" else []
    try:
        with (
            torch.random.fork_rng(gpus, device_type="cuda"),
            torch.cuda.device(device if gpus else -1),
            torch.enable_grad(),
        ):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Numerics:
    """The caller's torch settings. Workers adopt them, or they would compute something else."""

    dtype: torch.dtype
    fp32_precision: tuple[str, ...]
    deterministic: bool
    warn_only: bool
    cudnn_benchmark: bool
    cudnn_deterministic: bool

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.get_default_dtype(),
            tuple(backend.fp32_precision for backend in _fp32_backends()),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
        )

    def adopt(self) -> None:
        current = self.current()
        torch.set_default_dtype(self.dtype)
        for backend, precision in zip(_fp32_backends(), self.fp32_precision, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
        if (current.deterministic, current.warn_only) != (self.deterministic, self.warn_only):
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.backends.cudnn.deterministic = self.cudnn_deterministic


def _fp32_backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
