"""Adds up one step's gradients over micro-batches and workers, at their owners."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import nn

from raytrainer._comm.buckets import Bucket
from raytrainer._comm.group import Work
from raytrainer._comm.rounds import Round
from raytrainer._core.errors import TaskError
from raytrainer._engine.strategies.replicated import sparse
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.owners import Shard

Gradients = dict[Shard, torch.Tensor]
_Subtrees = dict[range, torch.Tensor]
"""One bucket's sums, by the micro-batches that each covers."""


class Reduction:
    """Call `backward` for each of this worker's micro-batches in order, then `finish`."""

    def __init__(self, exchange: Exchange, shares: Sequence[range]) -> None:
        self.used: set[str] = set()
        """The parameters that got a gradient here. No gradient is not a zero gradient."""
        self._exchange, self._group, self._shares = exchange, exchange.group, shares
        self._messages = Round(self._group, self._group.shared_gradients)
        self._sparse: dict[str, list[torch.Tensor]] = defaultdict(list)

    def backward(self, loss: torch.Tensor | None, index: int) -> None:
        self._add(loss, index)
        for name, gradient in _take_gradients(self._exchange.sparse).items():
            self._sparse[name].append(gradient)
            self.used.add(name)

    def finish(self) -> Gradients:
        """The whole step's gradient for each shard that this worker owns."""
        return self._finish() | self._finish_sparse()

    def _add(self, loss: torch.Tensor | None, index: int) -> None:
        raise NotImplementedError

    def _finish(self) -> Gradients:
        raise NotImplementedError

    def _finish_sparse(self) -> Gradients:
        exchange = self._exchange
        if not exchange.sparse:
            return {}
        mine = {name: list(map(sparse.coalesced, self._sparse[name])) for name in exchange.sparse}
        counts = self._group.share({name: sparse.count_rows(gradients) for name, gradients in mine.items()})
        sums = {
            shard: sparse.sum_at_owner(
                self._group, mine[name], [each[name] for each in counts], exchange.sparse[name], shard.owner
            )
            for shard in exchange.shards
            if (name := shard.name) in mine
        }
        return {shard: total for shard, total in sums.items() if total is not None}


class OverlappedReduction(Reduction):
    """Over a network, sends each bucket once the last backward pass has filled it and all before it."""

    def __init__(self, exchange: Exchange, shares: Sequence[range]) -> None:
        super().__init__(exchange, shares)
        self._lock = threading.Lock()
        self._ready: set[str] = set()
        self._sent = 0
        self._works: list[Work] = []
        self._mine: dict[Bucket, torch.Tensor] = {}
        self._awaited: list[Bucket] = []
        if exchange.direct:
            self._expect([peer for peer in self._group.peers if shares[peer]])

    def _expect(self, peers: list[int]) -> None:
        for tag, bucket in enumerate(self._exchange.buckets, start=1):
            for peer in peers if bucket.owner == self._group.rank else ():
                self._messages.expect(bucket, peer, tag, partial(self._exchange.inbox, bucket, peer))
                self._awaited.append(bucket)

    def _add(self, loss: torch.Tensor | None, index: int) -> None:
        if loss is None:
            return
        group = self._group
        # Writing to a board is this thread's own work, so hooks would hide nothing and only cost time.
        overlap = group.size > 1 and not group.shared_gradients and index == self._shares[group.rank][-1]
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
        with self._lock:  # autograd runs the hooks of each device on a thread of its own
            if name in self._ready:
                raise TaskError(
                    f"The gradient of {name} arrived twice in one backward pass, after the first was due to "
                    "be sent. Pass use_reentrant=False to torch.utils.checkpoint."
                )
            self._ready.add(name)
            self._send_ready()

    def _send_ready(self) -> None:
        """Only ever in the one fixed order: NCCL pairs messages by their order alone."""
        exchange, group = self._exchange, self._group
        while self._sent < len(exchange.buckets):
            bucket = exchange.buckets[self._sent]
            names = [shard.name for shard in exchange.shards_in(bucket)]
            if not self._ready.issuperset(names):
                return
            self._sent += 1
            flat = exchange.pack(bucket, self._dense_gradients(names))
            if bucket.owner == group.rank:
                self._mine[bucket] = flat
            if not exchange.direct:
                self._works.append(group.reduce(flat, bucket.owner))
            elif bucket.owner != group.rank and self._shares[group.rank]:
                self._messages.send(flat, [bucket.owner], tag=self._sent)

    def _dense_gradients(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        found = {name: self._exchange.dense[name].grad for name in names}
        gradients = {name: _dense(gradient) for name, gradient in found.items() if gradient is not None}
        self.used.update(gradients)
        return gradients

    def _finish(self) -> Gradients:
        exchange = self._exchange
        if self._group.size == 1:
            gradients = self._dense_gradients(list(exchange.dense))
            return {shard: gradients[shard.name] for shard in exchange.shards if shard.name in gradients}
        self._ready.update(exchange.dense)
        self._send_ready()
        for bucket, arrival in zip(self._awaited, self._messages.finish(), strict=True):
            self._mine[bucket] += arrival
        self._group.wait(self._works)
        sums: Gradients = {}
        for bucket, flat in self._mine.items():
            sums |= exchange.unpack(bucket, flat)
        return sums


class TreeReduction(Reduction):
    """Adds micro-batches along one fixed binary tree, so the bits don't depend on who computed which.

    Each worker sends the sums of the subtrees that it covers whole, and the owner completes the tree.
    """

    def __init__(self, exchange: Exchange, shares: Sequence[range]) -> None:
        super().__init__(exchange, shares)
        self._subtrees: list[tuple[range, dict[str, torch.Tensor]]] = []

    def _add(self, loss: torch.Tensor | None, index: int) -> None:
        if loss is not None:
            loss.backward()
        span = range(index, index + 1)
        sums = {name: _dense(gradient) for name, gradient in _take_gradients(self._exchange.dense).items()}
        self.used.update(sums)
        while self._subtrees and _are_siblings(self._subtrees[-1][0], span):
            left_span, left = self._subtrees.pop()
            for name, gradient in sums.items():
                left[name] = left[name].add_(gradient) if name in left else gradient
            span, sums = range(left_span.start, span.stop), left
        self._subtrees.append((span, sums))

    def _finish(self) -> Gradients:
        exchange, leaves = self._exchange, self._shares[-1].stop
        sums: Gradients = {}
        for device in dict.fromkeys(bucket.device for bucket in exchange.buckets):
            buckets = [bucket for bucket in exchange.buckets if bucket.device == device]
            collect = (
                self._by_messages if device.type == "cpu" or self._group.size == 1 else self._by_all_to_all
            )
            for bucket, subtrees in collect(buckets):
                root = _tree_total(subtrees, range(1 << (leaves - 1).bit_length()), leaves)
                # Adding 0.0 turns -0.0, which only survives where no zeros were sent, into 0.0. It also copies
                # each gradient out of its bucket: a CUDA reduction's bits depend on how its input is aligned.
                sums |= {shard: gradient + 0.0 for shard, gradient in exchange.unpack(bucket, root).items()}
        return sums

    def _by_messages(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, _Subtrees]]:
        exchange, group = self._exchange, self._group
        spans = [(rank, span) for rank, share in enumerate(self._shares) for span in whole_subtrees(share)]
        own = dict(self._subtrees)
        awaited, parts = [], defaultdict[Bucket, _Subtrees](dict)
        for number, bucket in enumerate(buckets):
            for slot, (rank, span) in enumerate(spans):
                tag = 1 + number * len(spans) + slot
                if bucket.owner == rank == group.rank:
                    parts[bucket][span] = exchange.pack(bucket, own[span])
                elif rank == group.rank:
                    self._messages.send(exchange.pack(bucket, own[span]), [bucket.owner], tag)
                elif bucket.owner == group.rank:
                    self._messages.expect(bucket, rank, tag, partial(exchange.inbox, bucket, slot))
                    awaited.append((bucket, span))
        for (bucket, span), arrival in zip(awaited, self._messages.finish(), strict=True):
            parts[bucket][span] = arrival
        yield from parts.items()

    def _by_all_to_all(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, _Subtrees]]:
        """Each collective brings every owner one bucket, so all links are busy and few copies are held."""
        exchange, group = self._exchange, self._group
        spans = list(map(whole_subtrees, self._shares))
        owned = [[bucket for bucket in buckets if bucket.owner == rank] for rank in range(group.size)]
        for turn in zip_longest(*owned):
            outgoing = [[exchange.pack(b, sums) for _, sums in self._subtrees] if b else [] for b in turn]
            if mine := turn[group.rank]:
                incoming = [[mine.numel] * len(each) for each in spans]
                arrivals = group.all_to_all(outgoing, incoming, mine.dtype, mine.device)
                yield mine, dict(zip(chain(*spans), arrivals, strict=True))
            else:
                group.all_to_all(outgoing, [[]] * group.size, torch.uint8, buckets[0].device)


def whole_subtrees(share: range) -> list[range]:
    """Cover `share` with the fewest nodes of the binary tree over all micro-batches."""
    spans: list[range] = []
    for index in share:
        span = range(index, index + 1)
        while spans and _are_siblings(spans[-1], span):
            span = range(spans.pop().start, span.stop)
        spans.append(span)
    return spans


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0


def _tree_total(known: Mapping[range, torch.Tensor], span: range, leaves: int) -> torch.Tensor:
    if span in known:
        return known[span]
    left, right = span[: len(span) // 2], span[len(span) // 2 :]
    total = _tree_total(known, left, leaves)
    return total.add_(_tree_total(known, right, leaves)) if right.start < leaves else total


def _take_gradients(parameters: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    for name in gradients:
        parameters[name].grad = None
    return gradients


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
