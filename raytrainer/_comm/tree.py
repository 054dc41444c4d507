"""A tree of TCP connections that combines one small message from every worker, and gives all the result.

Messages go up the tree, are combined on the way, and the result comes down again. That takes 2 (N - 1) messages in
all, and a number of hops that grows with log N. The connections carry nothing else, so a message never queues
behind a tensor. Unlike gloo, they send and receive on the calling thread.

Ranks are divided into two halves, each with a root, and the roots swap what they have. So two workers need one hop.
"""

import io
import json
import secrets
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch.distributed import Store

from raytrainer._comm import backends
from raytrainer._core.errors import PeerLostError

Combine = Callable[[list[bytes]], bytes]
"""Makes one message of those of consecutive ranks, which come in rank order. It must be associative."""

FAN_OUT = 8
_LENGTH_BYTES = 8
# Both roots may send before they receive only if a socket's buffer is sure to hold the message.
_BUFFERED_BYTES = 1 << 12
_GREETING_SECONDS = 5.0


class Neighbors(NamedTuple):
    parent: int
    """For a root, the other root."""
    children: list[int]
    is_root: bool


def neighbors_of(rank: int, size: int) -> Neighbors:
    """Each subtree is a range of ranks, headed by its first. `size` is at least 2."""
    ranks, other = _divide(range(size), 2)
    if rank in other:
        ranks, other = other, ranks
    parent, root = other[0], ranks[0]
    while ranks[0] != rank:
        parent, ranks = ranks[0], next(each for each in _divide(ranks[1:], FAN_OUT) if rank in each)
    return Neighbors(parent, [each[0] for each in _divide(ranks[1:], FAN_OUT)], rank == root)


def _divide(ranks: range, most: int) -> list[range]:
    ends = sorted({len(ranks) * part // most for part in range(most + 1)})
    return [ranks[start:stop] for start, stop in pairwise(ends)]


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(_LENGTH_BYTES, "little") + message


def unframe(frames: bytes) -> list[bytes]:
    """The messages of several frames that were joined."""
    messages, reader = [], io.BytesIO(frames)
    while length := reader.read(_LENGTH_BYTES):
        messages.append(reader.read(int.from_bytes(length, "little")))
    return messages


class _Link:
    """A connection to one neighbor, which carries whole messages."""

    def __init__(self, connection: socket.socket, peer: int) -> None:
        connection.settimeout(None)  # The driver detects dead and stuck workers.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader, self._peer = connection, connection.makefile("rb"), peer
        weakref.finalize(self, connection.close)

    def send(self, message: bytes) -> None:
        self._connection.sendall(frame(message))

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little"))

    def shut_down(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self, count: int) -> bytes:
        if len(content := self._reader.read(count)) < count:
            raise ConnectionError(f"rank {self._peer} has left")
        return content


class Tree:
    """One worker's place in the tree. All workers must call `connect` and `all_reduce` together."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._links: dict[int, _Link] = {}
        self._closed = False

    @cached_property
    def _neighbors(self) -> Neighbors:
        return neighbors_of(self._rank, self._size)

    def connect(self, store: Store, address: str) -> None:
        """Each worker calls its neighbor of lower rank, and answers those of higher rank."""
        parent, children, _ = self._neighbors
        callers = {peer for peer in [parent, *children] if peer > self._rank}
        if not callers:
            self._call(parent, store)
            return
        with backends.listen(backends.address_for_peers(address)) as listener:
            key = secrets.token_hex()
            store.set(f"tree/{self._rank}", json.dumps([*listener.getsockname()[:2], key]))
            if parent < self._rank:
                self._call(parent, store)
            self._answer(listener, {_greeting(key, peer): peer for peer in callers})

    def all_reduce(self, message: bytes, combine: Combine) -> bytes:
        """Return all ranks' messages, combined. Every rank gets the same bytes."""
        parent, children, is_root = self._neighbors
        try:
            if children:
                message = combine([message, *(self._links[child].receive() for child in children)])
            if is_root:
                message = combine(self._swap_halves(message))
            else:
                self._links[parent].send(message)
                message = self._links[parent].receive()
            for child in children:
                self._links[child].send(message)
        except OSError as error:
            self.close()  # This passes the news on to the workers that have no connection to the lost one.
            raise PeerLostError(str(error)) from None
        return message

    def close(self) -> None:
        """Shut the connections down, which wakes anyone waiting at either end. Any thread may call this."""
        self._closed = True
        for link in list(self._links.values()):
            link.shut_down()

    def _swap_halves(self, own: bytes) -> list[bytes]:
        link = self._links[self._neighbors.parent]
        if self._rank == 0 or len(own) <= _BUFFERED_BYTES:
            link.send(own)
            other = link.receive()
        else:
            other = link.receive()
            link.send(own)
        return [own, other] if self._rank == 0 else [other, own]

    def _call(self, peer: int, store: Store) -> None:
        host, port, key = json.loads(store.get(f"tree/{peer}"))
        connection = socket.create_connection((host, port), backends.CONNECT_TIMEOUT.total_seconds())
        connection.sendall(_greeting(key, self._rank))
        self._add(peer, connection)

    def _answer(self, listener: socket.socket, callers: dict[bytes, int]) -> None:
        """Accept the callers by their greetings. Anything else, such as a port scan, is hung up on."""
        deadline, length = time.monotonic() + backends.CONNECT_TIMEOUT.total_seconds(), len(min(callers))
        while callers:
            listener.settimeout(max(deadline - time.monotonic(), 0))
            connection, _ = listener.accept()
            connection.settimeout(_GREETING_SECONDS)
            try:
                peer = callers.pop(connection.recv(length, socket.MSG_WAITALL))
            except (KeyError, OSError):
                connection.close()
            else:
                self._add(peer, connection)

    def _add(self, peer: int, connection: socket.socket) -> None:
        self._links[peer] = _Link(connection, peer)
        if self._closed:  # `close` came too early for this connection.
            self.close()


def _greeting(key: str, rank: int) -> bytes:
    return f"{key}{rank:08}".encode()
