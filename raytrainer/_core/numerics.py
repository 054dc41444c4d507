"""Copies the process-wide torch settings that affect results from the caller to the workers."""

import logging
import os
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import torch

log = logging.getLogger(__name__)

_WORKSPACE_VARIABLE, _WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"


@dataclass(frozen=True)
class Determinism:
    """The settings that decide which kernels torch may choose."""

    algorithms: bool
    warn_only: bool
    cudnn_benchmark: bool
    cudnn_deterministic: bool

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
        )

    def adopt(self) -> None:
        current = self.current()
        # torch's setter imports its compiler, which takes seconds.
        if (current.algorithms, current.warn_only) != (self.algorithms, self.warn_only):
            torch.use_deterministic_algorithms(self.algorithms, warn_only=self.warn_only)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.backends.cudnn.deterministic = self.cudnn_deterministic


@dataclass(frozen=True)
class Numerics:
    """The caller's dtype, precision and determinism settings, which every worker adopts."""

    dtype: torch.dtype
    fp32_precision: dict[str, str]
    determinism: Determinism

    @classmethod
    def current(cls) -> Self:
        precision = {name: backend.fp32_precision for name, backend in _fp32_backends().items()}
        return cls(torch.get_default_dtype(), precision, Determinism.current())

    def adopt(self) -> None:
        torch.set_default_dtype(self.dtype)
        _set_fp32_precision(self.fp32_precision)
        self.determinism.adopt()


def require_deterministic_kernels(device: torch.device) -> None:
    """Make every later GPU operation either give reproducible bits or raise."""
    Determinism(algorithms=True, warn_only=False, cudnn_benchmark=False, cudnn_deterministic=True).adopt()
    # cuBLAS picks its kernels by the size of its workspace, which torch reads once in a process.
    if os.environ.get(_WORKSPACE_VARIABLE) != _WORKSPACE and torch.accelerator.max_memory_allocated(device):
        log.warning(
            "This process used its GPU before the bitwise run could set %s=%s, so the run's bits may differ "
            "from those of workers. Set that variable before Python starts, or use 1 or more workers.",
            *(_WORKSPACE_VARIABLE, _WORKSPACE),
        )
    os.environ[_WORKSPACE_VARIABLE] = _WORKSPACE


def _set_fp32_precision(wanted: dict[str, str]) -> None:
    """Set both torch's old and new precision flags. `cudnn.flags()` and `max-autotune` raise if they differ."""
    tf32, bf16 = wanted["cuda.matmul"] == "tf32", wanted["mkldnn.matmul"] == "bf16"
    torch.set_float32_matmul_precision("medium" if tf32 and bf16 else "high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = wanted["cudnn.conv"] == "tf32"
    for name, backend in _fp32_backends().items():
        backend.fp32_precision = wanted[name]


def _fp32_backends() -> dict[str, Any]:
    names = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"]
    return {name: attrgetter(name)(torch.backends) for name in names}
