"""Groups shards into the messages that take gradients to their owners, and new weights back."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from raytrainer._comm.buckets import Bucket, make_buckets, publish
from raytrainer._comm.group import Group
from raytrainer._engine.strategies.owners import Shard
from raytrainer._engine.strategies.replicated.owned_optimizers import laid_out_like


class Exchange:
    """The fixed order of messages for one set of parameters, which every step reuses."""

    def __init__(
        self,
        group: Group,
        parameters: Mapping[str, nn.Parameter],
        shards: Sequence[Shard],
        sparse: Collection[str],
    ) -> None:
        self.group = group
        self.dense = {name: parameter for name, parameter in parameters.items() if name not in sparse}
        self.sparse = {name: parameter for name, parameter in parameters.items() if name in sparse}
        self.parameters = parameters
        # Backward reaches the last layers first.
        self.shards = [shard for shard in reversed(shards) if shard.name in parameters]
        self._weight_buckets = self._bucket(self.shards)
        self._dense_shards = [shard for shard in self.shards if shard.name in self.dense]
        self.buckets = self._bucket(self._dense_shards)
        self.last_bucket = {shard.name: bucket for bucket in self.buckets for shard in self.shards_in(bucket)}
        """For each dense parameter, the last bucket that holds a part of it."""

    def shards_in(self, bucket: Bucket) -> list[Shard]:
        return [self._dense_shards[position] for position in bucket.members]

    def pack(self, bucket: Bucket, gradients: Mapping[str, torch.Tensor]) -> torch.Tensor:
        shards = self.shards_in(bucket)
        return bucket.pack([s.of(gradients[s.name]) if s.name in gradients else None for s in shards])

    def unpack(self, bucket: Bucket, flat: torch.Tensor) -> dict[Shard, torch.Tensor]:
        return dict(zip(self.shards_in(bucket), bucket.unpack(flat), strict=True))

    def laid_out(self, shard: Shard, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient in the memory layout of its weight."""
        return laid_out_like(shard.of(self.parameters[shard.name].detach()), gradient)

    def publish_weights(self, updated: Collection[str]) -> None:
        if self.group.size > 1:
            names = [shard.name for shard in self.shards]
            due = [b for b in self._weight_buckets if any(names[member] in updated for member in b.members)]
            publish(self.group, due, self._weights(self.shards), self.group.shared_weights)

    def _weights(self, shards: Sequence[Shard]) -> list[torch.Tensor]:
        return [shard.of(self.parameters[shard.name].detach()) for shard in shards]

    def _bucket(self, shards: Sequence[Shard]) -> list[Bucket]:
        return make_buckets(self._weights(shards), [shard.owner for shard in shards])
