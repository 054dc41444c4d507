"""Refuses a forward pass that writes to a sharded weight, since the change would go with the gathered copy."""

from collections.abc import Sequence

import torch

from raytrainer._comm.group import Group
from raytrainer._core.errors import TaskError
from raytrainer._engine.checksums import checksum
from raytrainer._engine.introspection import storage_id, version_of
from raytrainer._engine.losses import to_floats
from raytrainer._engine.strategies.fully_sharded.weight import ShardedWeight


class WriteCheck:
    """Only a checksum shows a write through `.data`.

    Those are taken until a weight has had a gradient, since an initialization from data may come in any step,
    and after that in the 1st, 2nd, 4th ... series of passes.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._series = group, 1
        self._in_use: set[ShardedWeight] = set()
        self._marks: dict[ShardedWeight, tuple[int, int]] = {}
        self._checksums: dict[ShardedWeight, torch.Tensor] = {}
        self._changed: list[tuple[ShardedWeight, torch.Tensor]] = []

    def gathered(self, weights: Sequence[ShardedWeight]) -> None:
        for weight in weights:
            self._marks[weight] = _mark(weight)
            if self._series.bit_count() == 1 or weight not in self._in_use:
                self._checksums[weight] = checksum(weight.parameter)
        self._in_use.update(weight for weight in weights if not weight.parameter.requires_grad)

    def got_gradient(self, weight: ShardedWeight) -> None:
        self._in_use.add(weight)

    def releasing(self, weights: Sequence[ShardedWeight]) -> None:
        for weight in weights:
            if self._marks.pop(weight) != _mark(weight):
                raise _error(weight)
            if (before := self._checksums.pop(weight, None)) is not None:
                self._changed.append((weight, checksum(weight.parameter) != before))

    def end_series(self) -> None:
        """This waits for the device, if any checksums were taken."""
        changed, self._changed = self._changed, []
        self._series += 1
        with self._group.awaiting_peers():
            flags = to_floats([flag for _, flag in changed])
        for (weight, _), flag in zip(changed, flags, strict=True):
            if flag:
                raise _error(weight)


def _mark(weight: ShardedWeight) -> tuple[int, int]:
    return version_of(weight.parameter), storage_id(weight.parameter)


def _error(weight: ShardedWeight) -> TaskError:
    return TaskError(
        f"A forward pass changed {weight.name}, which is sharded, so the change would be lost. Make it in run_step, "
        "inside `with step.full_parameters():`. To initialize from data, do so in the constructor."
    )
