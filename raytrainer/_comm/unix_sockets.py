"""Unix sockets between workers on one machine. Unlike gloo's, a message passes through no other thread."""

import socket
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from raytrainer._core.errors import PeerLostError

LARGEST_FRAME = 1 << 14
"""All send before any receives, so two of these must fit a socket's buffer."""


class UnixSocketMesh:
    def __init__(self, rank: int) -> None:
        self._rank, self._sockets = rank, dict[int, socket.socket]()

    @classmethod
    def connect(cls, rank: int, address: str | None, share: Callable[[Any], list[Any]]) -> Self | None:
        """All workers call it together. None unless all give the same address, and each reaches the others."""
        mesh, name = cls(rank), f"\0raytrainer-{uuid.uuid4().hex}"
        with ExitStack() as stack, _guarded():
            try:
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(name)
                listener.listen(socket.SOMAXCONN)
            except OSError:  # only Linux has such names
                address = None
            addresses, names = zip(*share((address, name)), strict=True)
            if address is None or set(addresses) != {address}:
                return None
            for peer in range(rank):
                mesh._add(peer, socket.socket(socket.AF_UNIX)).bind(f"{names[rank]}-{peer}")
            failed = any(link.connect_ex(names[peer]) for peer, link in mesh._sockets.items())
            if any(share(failed)):  # as between containers that have the same address
                return None
            callers = {f"{names[peer]}-{rank}".encode(): peer for peer in range(rank + 1, len(names))}
            while callers:  # they are all in the backlog by now
                link, caller = listener.accept()
                if caller in callers:
                    mesh._add(callers.pop(caller), link)
        return mesh

    def gather(self, frames: Sequence[memoryview]) -> None:
        """Send this rank's frame to all, and fill the others."""
        with _guarded():
            for link in self._sockets.values():
                link.sendall(frames[self._rank])
            for peer, link in self._sockets.items():
                missing = frames[peer]
                while missing:
                    if not (count := link.recv_into(missing)):
                        raise PeerLostError(f"rank {peer} has left")
                    missing = missing[count:]

    def trade(self, file: int) -> Iterator[tuple[int, int]]:
        """Every rank with its file descriptor, for this one's."""
        yield self._rank, file
        with _guarded():
            for link in self._sockets.values():
                socket.send_fds(link, [b"."], [file])
            for peer, link in self._sockets.items():
                if not (received := socket.recv_fds(link, 1, 1)[1]):
                    raise PeerLostError(f"rank {peer} has left")
                yield peer, received[0]

    def close(self) -> None:
        """From any thread. Whoever waits at either end wakes."""
        for link in self._sockets.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _add(self, peer: int, link: socket.socket) -> socket.socket:
        link.settimeout(None)  # whatever the process's default is
        weakref.finalize(self, link.close)
        self._sockets[peer] = link
        return link


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerLostError(str(error)) from None
