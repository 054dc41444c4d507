"""One sharded parameter on one worker."""

import math
import weakref

import torch
from torch import nn

from raytrainer._core.errors import TaskError
from raytrainer._engine.strategies.absent import placeholder_like
from raytrainer._engine.strategies.fully_sharded.building import placement_of, unfilled_like
from raytrainer._engine.strategies.fully_sharded.flat_buffers import FlatBuffers
from raytrainer._engine.strategies.owners import Shard


class ShardedWeight:
    """Either each rank holds an equal run of rows, or `owner` holds the whole tensor in the parameter itself.

    Values travel as flat tensors in memory order. The last ranks' runs are padded, as NCCL wants equal sizes.
    """

    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        owner: int | None,
        rank: int,
        size: int,
        buffers: FlatBuffers,
        has_master: bool = False,
    ) -> None:
        self._buffers = buffers
        self.name, self.parameter, self.owner = name, parameter, owner
        self.has_master, self.built_as = has_master, parameter.dtype
        self.layout, self.device = (
            torch.empty_like(parameter.detach(), device="meta", dtype=torch.bfloat16 if has_master else None),
            placement_of(parameter),
        )
        self.shards = _cut_by_rows(name, len(parameter), size) if owner is None else [Shard(name, owner)]
        self.own_shard = next((shard for shard in self.shards if shard.owner == rank), None)
        self._built_on, self.is_sole_owner = parameter.device, owner == rank
        self._slice_numel = self.shards[0].of(self.layout).numel()
        self.padded_numel = self._slice_numel * (size if owner is None else 1)
        self._slice = self.new_flat(self._slice_numel if owner is None else 0)
        self._placeholder = placeholder_like(self.layout, self.device)
        self._last_gathered: weakref.ref[torch.UntypedStorage] | None = None
        if self.is_sole_owner:
            parameter.data = torch.empty_like(self.layout, device=self.device)

    @property
    def own(self) -> torch.Tensor:
        """The values of `own_shard`."""
        assert self.own_shard, "this worker owns no part of the weight"
        return self.parameter.detach() if self.is_sole_owner else self.shaped(self._slice)

    @property
    def own_flat(self) -> torch.Tensor:
        """What this worker contributes to a gather, with its padding."""
        if not self.is_sole_owner:
            return self._slice
        values = self.parameter.detach()
        if values.stride() != self.layout.stride():  # Something has assigned to its `.data`.
            values = torch.empty_like(self.layout, device=self.device).copy_(values)
        return values.as_strided([values.numel()], [1])

    @property
    def has_views(self) -> bool:
        """Whether something still refers to the memory that it was last gathered in."""
        return self._last_gathered is not None and self._last_gathered() is not None

    def new_flat(self, numel: int) -> torch.Tensor:
        return self._buffers.empty(numel, self.layout.dtype, self.device)

    def part(self, flat: torch.Tensor, shard: Shard) -> torch.Tensor:
        """A shard's elements in a flat tensor of the whole."""
        start = 0 if shard.rows is None else shard.owner * self._slice_numel
        return flat[start : start + shard.of(self.layout).numel()]

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """The start of a flat tensor, in the shape of `own_shard`."""
        assert self.own_shard, "this worker owns no part of the weight"
        shape = self.own_shard.of(self.layout).shape
        return flat[: shape.numel()].view(shape)

    def room_for_whole(self) -> torch.Tensor:
        """If the task has kept a view of the weight, the same memory is used again, so the view stays current."""
        if self.is_sole_owner:
            return self.own_flat
        storage = self._last_gathered() if self._last_gathered else None
        if storage is not None:
            return self.new_flat(0).set_(storage, 0, [self.padded_numel], [1])
        flat = self.new_flat(self.padded_numel)
        self._last_gathered = weakref.ref(flat.untyped_storage())
        return flat

    def make_present(self, flat: torch.Tensor) -> None:
        if not self.is_sole_owner:
            self._point_at(flat.as_strided(self.layout.shape, self.layout.stride()))

    def make_absent(self, absent_class: type[nn.Parameter]) -> None:
        if not self.is_sole_owner:
            self._point_at(self._placeholder)
            self.parameter.__class__ = absent_class

    def keep_changes(self) -> None:
        """Copy this worker's rows out of the whole parameter, which the task may have written to."""
        whole = self.parameter.detach()
        if (whole.shape, whole.dtype) != (self.layout.shape, self.layout.dtype):
            raise TaskError(
                f"{self.name} changed its shape or type during the run. Write into it with copy_."
            )
        if self.own_shard and not self.is_sole_owner:
            self.own.copy_(self.own_shard.of(whole))

    def close(self) -> None:
        """Leave the parameter as it was built, but without its values."""
        self._point_at(unfilled_like(self.layout.to(self.built_as), self._built_on))
        self._slice = self.new_flat(0)  # This object is in a reference cycle, so it may live on for long.

    def _point_at(self, values: torch.Tensor) -> None:
        self.parameter.__class__ = nn.Parameter
        self.parameter.data = values


def _cut_by_rows(name: str, rows: int, ranks: int) -> list[Shard]:
    each = math.ceil(rows / ranks)
    starts = range(0, rows, each)
    return [Shard(name, rank, range(start, min(start + each, rows))) for rank, start in enumerate(starts)]
