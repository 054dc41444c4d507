"""Buffers that a forward pass changes, such as BatchNorm's statistics.

Every micro-batch starts from the step's buffers, and the first micro-batch's result is kept. That rule
knows nothing of the worker count. Non-persistent buffers count as caches, and are left alone.
"""

from collections.abc import Collection

import torch
from torch import nn

from raytrainer._engine.buckets import broadcast
from raytrainer._engine.group import Group
from raytrainer._errors import TaskError

# Larger buffers are mostly constant tables and masks, so comparing them is cheaper than sending them.
_ALWAYS_SENT_BELOW_BYTES = 1 << 16


class Buffers:
    def __init__(self, task: nn.Module) -> None:
        # The one private name of nn.Module in use: state_dict() hides the flag behind hooks and renames.
        self._slots = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in task.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        self._before: dict[str, torch.Tensor] = {}
        self._kept: dict[str, torch.Tensor] = {}

    def begin_step(self) -> None:
        self._before, self._kept = self._copy(), {}

    def keep(self) -> None:
        """The micro-batch that has just run is the step's first."""
        self._kept = self._copy()

    def rewind(self) -> None:
        self._write(self._before)

    def changes(self) -> dict[str, torch.Tensor | float]:
        """For each kept buffer, a flag that may still be on the device."""
        return {
            name: 1.0 if kept.nbytes < _ALWAYS_SENT_BELOW_BYTES else (kept != self._before[name]).any()
            for name, kept in self._kept.items()
        }

    def commit(self, changed: Collection[str], source: int, group: Group) -> None:
        """Give every worker the result that `source` kept."""
        self._write({name: self._kept[name] for name in changed if group.rank == source})
        broadcast(group, [self._current(name) for name in changed], source)

    def _current(self, name: str) -> torch.Tensor:
        return getattr(*self._slots[name])  # looked up each time: a forward pass may assign a new tensor

    def _copy(self) -> dict[str, torch.Tensor]:
        return {name: self._current(name).detach().clone() for name in self._slots}

    def _write(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            buffer = self._current(name)
            if (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
                raise TaskError(
                    f"A forward pass changed the buffer {name} from {value.dtype} {tuple(value.shape)} to "
                    f"{buffer.dtype} {tuple(buffer.shape)}. Keep its shape and type fixed, or register it "
                    "with persistent=False if it is only a cache."
                )
            buffer.detach().copy_(value)
