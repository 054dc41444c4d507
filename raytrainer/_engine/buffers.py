"""Buffers that a forward pass changes, such as BatchNorm's statistics.

Every micro-batch starts from the step's buffers, and the first micro-batch's result is kept. That rule
gives the same result on any number of workers. Non-persistent buffers count as caches, and are left alone.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._comm.publishing import broadcast
from raytrainer._core.errors import TaskError
from raytrainer._core.foreach import copy_pairs, is_plain
from raytrainer._engine.introspection import (
    MODULE_ATTRIBUTES,
    AttributeWatch,
    is_dense,
    persistent_buffers,
    version_of,
)

# Larger buffers are mostly constant tables and masks, so comparing them is cheaper than sending them.
_ALWAYS_SENT_BELOW_BYTES = 1 << 16


class Layout(NamedTuple):
    """What another worker must know to make room for a buffer. It survives JSON."""

    shape: list[int]
    dtype: str
    on_cpu: bool


class Buffers:
    """A forward pass may write to a buffer, assign it anew, resize it, or fill one that is None."""

    def __init__(self, task: nn.Module) -> None:
        self._locations = persistent_buffers(task)
        self._built = {name: _layout(self._current(name)) for name in self._locations}
        self._tensors: dict[str, torch.Tensor | None] = {}
        self._before: dict[str, torch.Tensor | None] = {}
        self._kept: dict[str, torch.Tensor | None] = {}
        self._spare: dict[str, torch.Tensor | None] = {}
        """The last step's `_kept`, whose memory is used again."""
        self._sparse_versions: dict[str, int] = {}

    def begin_step(self) -> None:
        self._tensors = {name: self._current(name) for name in self._locations}
        self._sparse_versions = {
            name: version_of(tensor)
            for name, tensor in self._tensors.items()
            if tensor is not None and not is_dense(tensor)
        }
        self._before = self._copy(reusing=self._before)
        self._spare, self._kept = self._kept or self._spare, {}

    def keep(self) -> None:
        """Keep the buffers' present values as the step's result. Call this after the first micro-batch."""
        self._kept, self._spare = self._copy(reusing=self._spare), {}

    def rewind(self) -> None:
        for name, version in self._sparse_versions.items():
            tensor = self._current(name)
            if tensor is None or tensor is not self._tensors[name] or version_of(tensor) != version:
                raise _sparse_buffer_error(name)
        self._write(self._before)

    def changes(self) -> dict[str, torch.Tensor | float]:
        """For each kept buffer, a flag that may still be on the device."""
        return {name: _differs(kept, self._before[name]) for name, kept in self._kept.items()}

    def kept_layout(self, name: str) -> Layout | None:
        return _layout(self._kept[name])

    def overflows(self) -> list[torch.Tensor]:
        """Flags, which may still be on the device, for whether a kept buffer is no longer finite."""
        groups = defaultdict[Any, list[tuple[torch.Tensor, torch.Tensor]]](list)
        for before, kept in self._kept_floats().values():  # Joining them saves kernel launches.
            groups[kept.dtype, kept.device].append((before.flatten(), kept.flatten()))
        return [_overflowed(*map(torch.cat, zip(*pairs, strict=True))) for pairs in groups.values()]

    def overflowed_names(self) -> list[str]:
        return [name for name, pair in self._kept_floats().items() if _overflowed(*pair)]

    def commit(self, changed: Mapping[str, Any], source: int, group: Group, device: torch.device) -> None:
        """Give every worker the result that `source` kept. `changed` has each buffer's `kept_layout`."""
        if group.rank == source:
            self._write({name: self._kept[name] for name in changed})
        else:
            for name, layout in changed.items():
                if (wanted := layout and Layout(*layout)) != _layout(self._current(name)):
                    setattr(*self._locations[name], _allocate(wanted, device) if wanted else None)
        if group.size > 1:
            broadcast(group, [each for name in changed if (each := self._current(name)) is not None], source)

    def resized(self) -> list[str]:
        """The buffers that differ in shape or type from those of a task that was just built."""
        return [name for name, built in self._built.items() if _layout(self._current(name)) != built]

    def _current(self, name: str) -> torch.Tensor | None:
        return getattr(*self._locations[name])

    def _copy(self, reusing: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        copies, pairs = dict[str, torch.Tensor | None](), []
        for name in (each for each in self._locations if each not in self._sparse_versions):
            tensor, old = self._current(name), reusing.get(name)
            if tensor is not None and not is_dense(tensor):
                raise _sparse_buffer_error(name)
            if tensor is None:
                copies[name] = None
            elif old is not None and is_plain(tensor, old) and _is_laid_out_alike(tensor, old):
                copies[name] = old
                pairs.append((old, tensor))
            else:
                copies[name] = tensor.detach().clone()
        copy_pairs(pairs)
        return copies

    def _write(self, values: Mapping[str, torch.Tensor | None]) -> None:
        """Write into the tensors that the step began with. One that a forward pass assigned may be a view."""
        pairs = []
        for name, value in values.items():
            tensor = self._tensors[name]
            if tensor is not None and value is not None and _is_laid_out_alike(tensor, value):
                pairs.append((tensor, value))
            else:
                tensor = None if value is None else value.clone()
            if self._current(name) is not tensor:
                setattr(*self._locations[name], tensor)
        copy_pairs(pairs)

    def _kept_floats(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each float buffer's old and new value, unless it is a large table or has just been resized."""
        return {
            name: (before, kept)
            for name, kept in self._kept.items()
            if kept is not None
            and (before := self._before[name]) is not None
            and kept.is_floating_point()
            and kept.itemsize > 1
            and _is_laid_out_alike(before, kept)
            and (kept.nbytes < _ALWAYS_SENT_BELOW_BYTES or is_running_statistic(name))
        }


class EvalBuffers:
    """Undoes what forward passes in eval mode do to buffers, as quantization's observers learn there too.

    Otherwise a row's score would depend on the rows that its worker had scored before.
    """

    def __init__(self, task: nn.Module) -> None:
        places = persistent_buffers(task).values()
        self._tensors = {place: getattr(*place) for place in places}
        self._copies = {
            place: tensor.detach().clone()
            for place, tensor in self._tensors.items()
            if is_dense(tensor)
            and tensor.nbytes < _ALWAYS_SENT_BELOW_BYTES  # A large buffer may hold quantized weights.
        }
        self._attributes = [AttributeWatch(module, MODULE_ATTRIBUTES, depth=0) for module in task.modules()]

    def undo(self) -> None:
        # A buffer that changes along with a plain attribute is a cache, and the attribute says that it is filled.
        if not self._tensors or any(watch.changed() for watch in self._attributes):
            return
        for place, tensor in self._tensors.items():
            if getattr(*place) is not tensor:
                setattr(*place, tensor)
        for place, copy in self._copies.items():
            if _is_laid_out_alike(tensor := self._tensors[place], copy):
                tensor.detach().copy_(copy)
            else:
                tensor.data = copy.clone()


def is_running_statistic(name: str) -> bool:
    """Whether this is a normalization layer's buffer, in which a NaN or an infinity is always a fault."""
    return name.rpartition(".")[2].startswith("running_")


def materialize_views(task: nn.Module) -> None:
    """`meshgrid` and `expand` give tensors whose elements share memory, so that nothing can be loaded into them."""
    for tensor in [*task.parameters(), *task.buffers()]:
        if is_dense(tensor) and not nn.parameter.is_lazy(tensor) and _overlaps_itself(tensor):
            tensor.data = tensor.detach().contiguous()


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    steps = [
        (size - 1, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    span = 1 + sum(count * stride for count, stride in steps)
    return span < tensor.numel() or any(stride == 0 for _, stride in steps)


def _layout(tensor: torch.Tensor | None) -> Layout | None:
    if tensor is None:
        return None
    return Layout(list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu)


def _allocate(layout: Layout, device: torch.device) -> torch.Tensor:
    return torch.empty(
        layout.shape, dtype=vars(torch)[layout.dtype], device="cpu" if layout.on_cpu else device
    )


def _is_laid_out_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and one.device == other.device


def _differs(kept: torch.Tensor | None, before: torch.Tensor | None) -> torch.Tensor | float:
    if kept is None or before is None:
        return float(kept is not before)
    if kept.nbytes < _ALWAYS_SENT_BELOW_BYTES or not _is_laid_out_alike(kept, before):
        return 1.0
    return (kept != before).any()


def _overflowed(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Only values that were finite count, since masks and running extremes hold infinities on purpose."""
    return (before.isfinite() & ~after.isfinite()).any()


def _sparse_buffer_error(name: str) -> TaskError:
    return TaskError(
        f"A forward pass changed the sparse buffer {name}. Make it dense, or register it with "
        "persistent=False if it is only a cache."
    )
