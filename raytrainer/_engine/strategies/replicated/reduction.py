"""Adds up one step's gradients over micro-batches and workers, at their owners."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import nn

from raytrainer._comm.buckets import Bucket
from raytrainer._comm.reducers import start_reducer
from raytrainer._comm.rounds import Round
from raytrainer._core.errors import TaskError
from raytrainer._engine.strategies import tree
from raytrainer._engine.strategies.base import Gradients, Reduced
from raytrainer._engine.strategies.replicated import sparse
from raytrainer._engine.strategies.replicated.exchange import Exchange

_SubtreeSums = dict[range, torch.Tensor]
"""One bucket's sums, by the micro-batches that each covers."""


class _BaseReduction(ABC):
    """Sums the sparse gradients. A subclass sums the dense ones."""

    def __init__(
        self, exchange: Exchange, shares: Sequence[range], wait_for_weights: Callable[[], None]
    ) -> None:
        self._exchange, self._group, self._shares = exchange, exchange.group, shares
        self._wait_for_weights = wait_for_weights
        self._used: set[str] = set()
        self._sparse: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)

    def backward(self, loss: torch.Tensor | None, index: int) -> None:
        self._wait_for_weights()
        self._backward(loss, index)
        for name, gradient in _take_gradients(self._exchange.sparse).items():
            self._sparse[name][index] = sparse.coalesced(gradient)
            self._used.add(name)

    def finish(self) -> Reduced:
        self._wait_for_weights()
        (dense, flats), sparse_sums = self._finish_dense(), self._finish_sparse()
        gradients = {
            shard: self._exchange.laid_out(shard, total) for shard, total in (dense | sparse_sums).items()
        }
        packed = [*flats, *sparse_sums.values()] if flats else list(gradients.values())
        return Reduced(gradients, list(self._exchange.parameters), self._used, packed)

    @abstractmethod
    def _backward(self, loss: torch.Tensor | None, index: int) -> None: ...

    @abstractmethod
    def _finish_dense(self) -> tuple[Gradients, list[torch.Tensor]]:
        """Returns the sums, and the flat tensors that hold them, if there are any."""

    def _finish_sparse(self) -> Gradients:
        exchange = self._exchange
        if not exchange.sparse:
            return {}
        mine = {name: self._sparse[name] for name in exchange.sparse}
        counts = self._group.share({name: sparse.count_rows(gradients) for name, gradients in mine.items()})
        sums = {
            shard: sparse.sum_at_owner(
                self._group, mine[name], [each[name] for each in counts], exchange.sparse[name], shard.owner
            )
            for shard in exchange.shards
            if (name := shard.name) in mine
        }
        return {shard: total for shard, total in sums.items() if total is not None}


class OverlappedReduction(_BaseReduction):
    """Sends each message as soon as the last backward pass has filled it and all messages before it.

    The bfloat16 gradients of the `rounded` parameters are added up in float32, and rounded once to be sent.
    """

    def __init__(
        self,
        exchange: Exchange,
        shares: Sequence[range],
        wait_for_weights: Callable[[], None],
        *,
        overlap: bool = True,
        rounded: Collection[str] = (),
    ) -> None:
        super().__init__(exchange, shares, wait_for_weights)
        self._overlap = overlap and exchange.can_overlap
        senders = [rank for rank, share in enumerate(shares) if share]
        self._reducer = start_reducer(self._group, exchange.messages, senders)
        self._lock = threading.Lock()
        self._ready: set[str] = set()
        self._sent = 0
        self._rounded = {name: exchange.dense[name] for name in rounded if name in exchange.dense}
        self._earlier_sums: dict[str, torch.Tensor] = {}

    def _backward(self, loss: torch.Tensor | None, index: int) -> None:
        if loss is None:
            return
        for name, gradient in _take_gradients(self._rounded).items():
            earlier = self._earlier_sums.get(name)
            self._earlier_sums[name] = gradient.float() if earlier is None else earlier.add_(gradient)
        overlap = self._overlap and index == self._shares[self._group.rank][-1]
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, name))
            for name, parameter in (self._exchange.dense.items() if overlap else ())
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    def _on_gradient(self, name: str, _: torch.Tensor) -> None:
        with self._lock:  # Autograd runs each device's hooks on a thread of its own.
            if name in self._ready:
                raise TaskError(
                    f"The gradient of {name} arrived twice in one backward pass, after the first was due to "
                    "be sent. Pass use_reentrant=False to torch.utils.checkpoint."
                )
            self._ready.add(name)
            self._send_ready()

    def _send_ready(self) -> None:
        """Send the filled messages in their fixed order, since NCCL pairs them by their order alone."""
        exchange = self._exchange
        while self._sent < len(exchange.messages):
            message = exchange.messages[self._sent]
            if not self._ready.issuperset(names := exchange.names[message]):
                return
            self._sent += 1
            self._reducer.add(message, exchange.pack(message, self._dense_gradients(names)))
            for name in names:
                if exchange.last_message[name] is message:  # Its memory is freed as soon as it has been sent.
                    exchange.dense[name].grad = None

    def _dense_gradients(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        for name in self._earlier_sums.keys() & names:
            parameter, earlier = self._rounded[name], self._earlier_sums.pop(name)
            total = earlier if parameter.grad is None else earlier.add_(parameter.grad)
            parameter.grad = total.to(parameter.dtype)
        found = {name: self._exchange.dense[name].grad for name in names}
        gradients = {name: _dense(gradient) for name, gradient in found.items() if gradient is not None}
        self._used.update(gradients)
        return gradients

    def _finish_dense(self) -> tuple[Gradients, list[torch.Tensor]]:
        exchange = self._exchange
        if self._group.size == 1:
            gradients = self._dense_gradients(list(exchange.dense))
            return {shard: gradients[shard.name] for shard in exchange.shards if shard.name in gradients}, []
        self._ready.update(exchange.dense)
        self._send_ready()
        sums: Gradients = {}
        for bucket, flat in (flats := self._reducer.finish()).items():
            sums |= exchange.unpack(bucket, flat)
        return sums, list(flats.values())


class TreeReduction(_BaseReduction):
    """Adds micro-batches along one fixed binary tree, so the bits don't depend on who computed which.

    Each worker sends the sums of the subtrees that it covers whole, and the owner completes the tree.
    """

    def __init__(
        self, exchange: Exchange, shares: Sequence[range], wait_for_weights: Callable[[], None]
    ) -> None:
        super().__init__(exchange, shares, wait_for_weights)
        self._sums: list[tuple[range, dict[str, torch.Tensor]]] = []

    def _backward(self, loss: torch.Tensor | None, index: int) -> None:
        if loss is not None:
            loss.backward()
        subtree = range(index, index + 1)
        sums = {name: _dense(gradient) for name, gradient in _take_gradients(self._exchange.dense).items()}
        self._used.update(sums)
        while self._sums and tree.are_siblings(self._sums[-1][0], subtree):
            left_subtree, left = self._sums.pop()
            for name, gradient in sums.items():
                left[name] = left[name].add_(gradient) if name in left else gradient
            subtree, sums = range(left_subtree.start, subtree.stop), left
        self._sums.append((subtree, sums))

    def _finish_dense(self) -> tuple[Gradients, list[torch.Tensor]]:
        exchange = self._exchange
        sums: Gradients = {}
        for device in dict.fromkeys(bucket.device for bucket in exchange.buckets):
            buckets = [bucket for bucket in exchange.buckets if bucket.device == device]
            collect = (
                self._by_messages if device.type == "cpu" or self._group.size == 1 else self._by_all_to_all
            )
            for bucket, known in collect(buckets):
                root = tree.total_of(known)
                # Adding 0.0 turns -0.0, which only survives where no zeros were sent, into 0.0. It also copies
                # each gradient out of its bucket: a CUDA reduction's bits depend on how its input is aligned.
                sums |= {shard: gradient + 0.0 for shard, gradient in exchange.unpack(bucket, root).items()}
        return sums, []

    def _by_messages(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, _SubtreeSums]]:
        exchange, group = self._exchange, self._group
        subtrees = [
            (rank, subtree)
            for rank, share in enumerate(self._shares)
            for subtree in tree.whole_subtrees(share)
        ]
        own, messages = dict(self._sums), Round(group, group.shared_gradients)
        awaited, parts = [], defaultdict[Bucket, _SubtreeSums](dict)
        for number, bucket in enumerate(buckets):
            for position, (rank, subtree) in enumerate(subtrees):
                tag = 1 + number * len(subtrees) + position
                if bucket.owner == rank == group.rank:
                    parts[bucket][subtree] = exchange.pack(bucket, own[subtree])
                elif rank == group.rank:
                    messages.send(exchange.pack(bucket, own[subtree]), [bucket.owner], tag)
                elif bucket.owner == group.rank:
                    messages.expect(bucket, rank, tag, bucket.empty)
                    awaited.append((bucket, subtree))
        for (bucket, subtree), arrival in zip(awaited, messages.finish(), strict=True):
            parts[bucket][subtree] = arrival
        yield from parts.items()

    def _by_all_to_all(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, _SubtreeSums]]:
        """Each collective brings every owner one bucket, so all links are busy and few copies are held."""
        exchange, group = self._exchange, self._group
        subtrees = list(map(tree.whole_subtrees, self._shares))
        owned = [[bucket for bucket in buckets if bucket.owner == rank] for rank in range(group.size)]
        for turn in zip_longest(*owned):
            outgoing = [[exchange.pack(b, sums) for _, sums in self._sums] if b else [] for b in turn]
            if mine := turn[group.rank]:
                incoming = [[mine.numel] * len(each) for each in subtrees]
                arrivals = group.all_to_all(outgoing, incoming, mine.dtype, mine.device)
                yield mine, dict(zip(chain(*subtrees), arrivals, strict=True))
            else:
                group.all_to_all(outgoing, [[]] * group.size, torch.uint8, buckets[0].device)


def _take_gradients(parameters: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    for name in gradients:
        parameters[name].grad = None
    return gradients


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
