"""From NumPy columns to a batch on the device."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from raytrainer._core.device import is_gpu
from raytrainer._core.nested import map_leaves
from raytrainer._engine.losses import Weights

log = logging.getLogger(__name__)

Collated = dict[int, tuple[Any, Weights]]
"""Batches and their loss weights, by their index in the step."""


@dataclasses.dataclass(frozen=True)
class StepRows:
    """One worker's view of a step."""

    sizes: tuple[int, ...]
    """The rows in each of the step's micro-batches."""
    shares: tuple[range, ...]
    """The micro-batches of each rank."""
    collate: Callable[[], Collated]
    """Gives this worker's batches. A step calls it once."""


def default_collate(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: _collate_column(name, column) for name, column in columns.items()}


def _collate_column(name: str, column: Any) -> Any:
    if isinstance(column, dict | list):
        return map_leaves(_tensor_if_numeric, column)
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype.kind in "OUS":
        return [_collate_column(name, item) for item in column.tolist()]
    if column.dtype.kind not in "biufc":
        return column
    dtype = torch.get_default_dtype() if column.dtype.kind == "f" else None
    if dtype and _rounds_whole_numbers(column, dtype):
        _warn_of_rounding(name, dtype)
    return _as_tensor(column, dtype)


def _tensor_if_numeric(value: Any) -> Any:
    return _as_tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value


def _as_tensor(array: np.ndarray, dtype: torch.dtype | None = None) -> torch.Tensor:
    # A copy, not a view: kernels may round differently where memory is aligned differently.
    return torch.from_numpy(array).to(dtype=dtype, copy=True, memory_format=torch.contiguous_format)


def _rounds_whole_numbers(column: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether the cast would change ids or times, which arrive as floats if some are missing."""
    if column.itemsize <= dtype.itemsize:
        return False
    large = column[np.abs(column) > 2 / torch.finfo(dtype).eps]
    whole = torch.from_numpy(large[large == np.floor(large)])
    return not whole.to(dtype).to(whole.dtype).equal(whole)


@cache  # It warns once in each process.
def _warn_of_rounding(name: str, dtype: torch.dtype) -> None:
    log.warning(
        "The column %r has whole numbers that %s rounds. They arrive as floats, as integers with missing "
        "values do. If they must stay exact, store them as integers without gaps, or override Task.collate.",
        name,
        dtype,
    )


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, *, plain: bool = False) -> Any:
    return map_leaves(
        lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value, plain=plain
    )


def move(batch: Any, device: torch.device) -> Any:
    """Move the tensors of a nested batch without blocking. Containers keep their types."""
    return _start_moving(batch, device)()


def prefetched(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Each batch on the device, with the next one already on its way."""
    started = (_start_moving(batch, device) for batch in chain(batches, [None]))
    return (take() for take, _ in pairwise(started))


def _start_moving(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start the copy, and return a function that waits for it and gives the batch."""
    if is_gpu(device):
        return _uploader(device).start(batch)
    return lambda: map_tensors(lambda tensor: tensor.to(device), batch)


class _Uploader:
    """Copies batches to a GPU on a side stream, beside the kernels under way.

    After a device-side assert, torch aborts the process if it has to free memory that another stream has used. The
    task's mistake would then pass for a lost worker. So no tensor gets a `record_stream`, and pinned memory is freed
    only right after the GPU has answered.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._under_way: deque[tuple[torch.Event, list[torch.Tensor]]] = deque()

    def start(self, batch: Any) -> Callable[[], Any]:
        while self._under_way and self._under_way[0][0].query():
            self._under_way.popleft()
        computing, pinned = torch.accelerator.current_stream(self._device), list[torch.Tensor]()

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self._device, non_blocking=True)
            # A copy from pageable memory would block. `empty_like` keeps a format such as channels_last.
            pinned.append(torch.empty_like(tensor, pin_memory=True).copy_(tensor))
            uploaded = torch.empty_like(tensor, device=self._device)
            self._stream.wait_stream(computing)  # Earlier kernels may still be using that memory.
            with self._stream:
                return uploaded.copy_(pinned[-1], non_blocking=True)

        moved, arrived = map_tensors(upload, batch), self._stream.record_event()
        self._under_way.append((arrived, pinned))

        def take() -> Any:
            computing.wait_event(arrived)
            return moved

        return take


_uploader = cache(_Uploader)
