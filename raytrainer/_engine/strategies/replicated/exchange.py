"""Groups shards into the messages that take gradients to their owners, and new weights back."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from raytrainer._comm.buckets import Bucket, Message, coalesce, goes_direct, make_buckets
from raytrainer._comm.group import Group
from raytrainer._comm.publishing import Delivery, publish_through_memory, start_publishing
from raytrainer._engine.strategies.owners import Shard
from raytrainer._engine.strategies.replicated.owned_optimizers import laid_out_like


class Exchange:
    """The messages for one set of parameters, which every step reuses."""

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
        # Backward reaches the last layers first. The dense shards come first, so they keep their positions.
        self.shards = [s for kind in (self.dense, self.sparse) for s in reversed(shards) if s.name in kind]
        self.buckets = self._buckets([shard for shard in self.shards if shard.name in self.dense])
        self.messages = coalesce(self.buckets, group.size)
        """The dense gradients' messages, in the order in which they are sent."""
        self._weight_messages = coalesce(self._buckets(self.shards), group.size)[::-1]
        self._revisions = 0
        self.names = {
            message: list(dict.fromkeys(self.shards[at].name for at in message.members))
            for message in [*self.messages, *self._weight_messages]
        }
        """The parameters of which each message holds a part."""
        self.last_message = {name: message for message in self.messages for name in self.names[message]}
        is_small = len({shard.stripe for shard in self.shards}) <= 1
        self._shares_memory = bool(group.shared_weights) and goes_direct(
            group, self._weight_messages, group.shared_weights
        )
        # The computing thread itself copies to shared memory, so there would be nothing to overlap.
        self.can_overlap = group.size > 1 and not self._shares_memory and not is_small

    def pack(self, message: Message, gradients: Mapping[str, torch.Tensor]) -> torch.Tensor:
        shards = map(self.shards.__getitem__, message.members)
        return message.pack([s.of(gradients[s.name]) if s.name in gradients else None for s in shards])

    def unpack(self, bucket: Bucket, flat: torch.Tensor) -> dict[Shard, torch.Tensor]:
        return dict(zip(map(self.shards.__getitem__, bucket.members), bucket.unpack(flat), strict=True))

    def laid_out(self, shard: Shard, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient in the memory layout of its weight."""
        parameter = self.parameters[shard.name]
        return (
            gradient
            if gradient.stride() == parameter.stride()
            else laid_out_like(self._weight(shard), gradient)
        )

    def publish_weights(self, updated: Collection[str]) -> list[Delivery]:
        """Start to send the new weights, and return the messages that are still under way."""
        if self.group.size == 1:
            return []
        due = [each for each in self._weight_messages if any(name in updated for name in self.names[each])]
        weights = list(map(self._weight, self.shards))
        if self.group.shared_weights and self._shares_memory:
            buckets = [bucket for message in due for bucket in message.buckets]
            publish_through_memory(self.group, buckets, weights, self.group.shared_weights)
            return []
        return start_publishing(self.group, due, weights)

    def parameters_in(self, message: Message) -> list[nn.Parameter]:
        return [self.parameters[name] for name in self.names[message]]

    def revise_order(self, order_of_use: Callable[[], Sequence[str]]) -> None:
        """In the 1st, 2nd, 4th, 8th ... call, adopt the order in which rank 0 needs the weights."""
        self._revisions += 1
        if self._revisions.bit_count() == 1:
            names = self.group.share(order_of_use() if self.group.rank == 0 else None)[0]
            place = {name: at for at, name in enumerate(names)}
            self._weight_messages.sort(key=lambda message: min(map(place.__getitem__, self.names[message])))

    def _weight(self, shard: Shard) -> torch.Tensor:
        # A write through `.data` isn't counted, so weights that arrive during a forward pass don't pass for its own.
        return shard.of(self.parameters[shard.name].data)

    def _buckets(self, shards: Sequence[Shard]) -> list[Bucket]:
        owners, stripes = [shard.owner for shard in shards], [shard.stripe for shard in shards]
        return make_buckets(list(map(self._weight, shards)), owners, stripes)
