"""From NumPy columns to a batch on the device."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


@dataclasses.dataclass(frozen=True)
class StepRows:
    """One worker's view of a step."""

    sizes: tuple[int, ...]
    """The rows in each of the step's micro-batches."""
    shares: tuple[range, ...]
    """The micro-batches of each rank."""
    columns: Mapping[int, dict[str, np.ndarray]]
    """This worker's micro-batches, by their index in the step."""


def default_collate(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: _collate_column(column) for name, column in columns.items()}


def _collate_column(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype.kind in "OUS":
        return [_collate_column(item) for item in column.tolist()]
    if column.dtype.kind not in "biufc":
        return column
    dtype = torch.get_default_dtype() if column.dtype.kind == "f" else None
    # A copy, not a view: kernels may round differently where memory is aligned differently.
    return torch.from_numpy(column).to(dtype=dtype, copy=True, memory_format=torch.contiguous_format)


def move(batch: Any, device: torch.device) -> Any:
    """Move the tensors of a nested batch without blocking. Containers keep their types."""
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.device.type == "cpu" and batch.layout == torch.strided:
            batch = batch.contiguous().pin_memory()  # a copy from pageable memory would block
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        for key, value in batch.items():
            moved[key] = move(value, device)
        return moved
    if isinstance(batch, Mapping):
        return {key: move(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(move(item, device) for item in batch)
    if isinstance(batch, list | tuple):
        return type(batch)(move(item, device) for item in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, move(getattr(batch, field.name), device))
        return twin
    return batch
