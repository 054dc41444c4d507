"""Gradients to their owners, and new weights back."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from raytrainer._comm.buckets import Bucket, goes_direct, make_buckets, publish
from raytrainer._comm.group import Group
from raytrainer._engine.strategies.replicated.owners import Shard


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
        self.direct = goes_direct(group, self.buckets, group.shared_gradients)
        self._inboxes: dict[tuple[Bucket, int], torch.Tensor] = {}

    def shards_in(self, bucket: Bucket) -> list[Shard]:
        return [self._dense_shards[position] for position in bucket.members]

    def pack(self, bucket: Bucket, gradients: Mapping[str, torch.Tensor]) -> torch.Tensor:
        shards = self.shards_in(bucket)
        return bucket.pack([s.of(gradients[s.name]) if s.name in gradients else None for s in shards])

    def unpack(self, bucket: Bucket, flat: torch.Tensor) -> dict[Shard, torch.Tensor]:
        return dict(zip(self.shards_in(bucket), bucket.unpack(flat), strict=True))

    def inbox(self, bucket: Bucket, slot: int) -> torch.Tensor:
        """A receive buffer on the CPU. It is kept, since fresh pages cost more than the copy."""
        if (bucket, slot) not in self._inboxes:
            self._inboxes[bucket, slot] = bucket.empty(torch.device("cpu"))
        return self._inboxes[bucket, slot]

    def publish_weights(self, updated: Collection[str]) -> None:
        if self.group.size > 1:
            names = [shard.name for shard in self.shards]
            due = [b for b in self._weight_buckets if any(names[member] in updated for member in b.members)]
            publish(self.group, due, self._weights(self.shards), self.group.shared_weights)

    def _weights(self, shards: Sequence[Shard]) -> list[torch.Tensor]:
        return [shard.of(self.parameters[shard.name].detach()) for shard in shards]

    def _bucket(self, shards: Sequence[Shard]) -> list[Bucket]:
        return make_buckets(self._weights(shards), [shard.owner for shard in shards])
