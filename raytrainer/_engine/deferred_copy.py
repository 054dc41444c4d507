"""Copies optimizer state for a checkpoint in the background, during the next forward and backward passes.

That state rests until the next update, which waits for the copy. A task may keep its optimizer and change the state
itself, so until then each tensor has another class, which makes any use of it wait too.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._core.background import in_background
from raytrainer._core.device import is_gpu
from raytrainer._core.device_errors import diagnosing
from raytrainer._core.nested import leaves
from raytrainer._core.task_errors import as_task_error
from raytrainer._engine.introspection import is_dense, is_sole_user_of_storage
from raytrainer._engine.names import never_compiled
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.optim.offload.host_state import state_tables

# The next step may never come, as when the driver waits for this checkpoint before a resize.
_MAX_SECONDS_BEFORE_START = 0.1


def resting_state(task: nn.Module, optimizers: Collection[NamedOptimizer]) -> list[torch.Tensor]:
    """The optimizers' tensors to which no write would go unnoticed. Call this before making any view of them."""
    if any(named.has_modes for named in optimizers):  # Their `train()` follows a save, and may write.
        return []
    buffers = set(map(id, task.buffers()))
    tables = [table for named in optimizers for table in state_tables(named.optimizer)]
    return [
        value
        for value in leaves([list(table.values()) for table in tables])
        if type(value) is torch.Tensor
        and is_dense(value)
        and value.ndim
        and id(value) not in buffers
        and is_sole_user_of_storage(value)
    ]


class DeferredCopy:
    """Runs `copy` on another thread, and keeps the `tensors` from changing until it has ended.

    `copy` must read them through views that it already has.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], copy: Callable[[], None], device: torch.device, group: Group
    ) -> None:
        self._tensors, self._may_start = tensors, threading.Event()
        if is_gpu(device):  # The side stream must not overtake the last update.
            with group.awaiting_peers():
                torch.accelerator.current_stream(device).synchronize()

        def run() -> None:
            self._may_start.wait(_MAX_SECONDS_BEFORE_START)
            with _beside_training(device, group):
                copy()

        self.copied = in_background(run)
        """It holds the error if the copy failed. That spoils the checkpoint, and leaves the live state intact."""
        for tensor in tensors:
            vars(tensor)["_finish_copy"], tensor.__class__ = self.finish, _BeingCopied

    def start(self) -> None:
        """Call this once a step is under way. Any earlier, the copy would compete with the driver's calls."""
        self._may_start.set()

    def finish(self) -> None:
        """Wait for the copy, and give the tensors their own class back."""
        self.start()
        wait([self.copied])
        tensors, self._tensors = self._tensors, ()
        for tensor in tensors:
            tensor.__class__ = torch.Tensor
            vars(tensor).pop("_finish_copy", None)


class _BeingCopied(torch.Tensor):
    _finish_copy: Callable[[], None]

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in leaves([args, kwargs]):
            if isinstance(value, cls):
                value._finish_copy()
        return func(*args, **(kwargs or {}))


@contextmanager
def _beside_training(device: torch.device, group: Group) -> Iterator[None]:
    """On a GPU, use a side stream. Each copy to the host blocks, so no tensor needs a `record_stream`."""
    with (
        as_task_error(lambda: f"The worker of rank {group.rank}, copying its optimizer state for a save,"),
        diagnosing(device, lambda: group.has_aborted_nccl),
        torch.Stream(device) if is_gpu(device) else nullcontext(),
    ):
        yield
