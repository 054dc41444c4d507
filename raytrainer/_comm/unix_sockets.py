"""Unix sockets between workers on one machine, over which they hand each other their shared memory."""

import socket
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from raytrainer._core.errors import PeerLostError


class UnixSocketMesh:
    """A socket from this worker to each of its peers, for file descriptors."""

    def __init__(self, rank: int) -> None:
        self._rank, self._sockets = rank, dict[int, socket.socket]()

    @classmethod
    def connect(cls, rank: int, address: str | None, share: Callable[[Any], list[Any]]) -> Self | None:
        """Connect every pair of workers. All of them must call this.

        It returns None on all workers unless they have the same `address` and can reach each other.
        """
        mesh, name = cls(rank), f"\0raytrainer-{uuid.uuid4().hex}"
        with ExitStack() as stack, _as_peer_lost():
            try:
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(name)
                listener.listen(socket.SOMAXCONN)
            except OSError:  # Only Linux has abstract socket names.
                address = None
            addresses, names = zip(*share((address, name)), strict=True)
            if address is None or set(addresses) != {address}:
                return None
            for peer in range(rank):
                mesh._add(peer, socket.socket(socket.AF_UNIX)).bind(f"{names[rank]}-{peer}")
            failed = any(connection.connect_ex(names[peer]) for peer, connection in mesh._sockets.items())
            if any(share(failed)):  # Separate containers can have the same address.
                return None
            callers = {f"{names[peer]}-{rank}".encode(): peer for peer in range(rank + 1, len(names))}
            while callers:  # Every caller is already in the backlog, so this doesn't block.
                connection, caller = listener.accept()
                if caller in callers:
                    mesh._add(callers.pop(caller), connection)
        return mesh

    def trade(self, file: int) -> Iterator[tuple[int, int]]:
        """Send a file descriptor to every peer, and yield each rank with its descriptor."""
        yield self._rank, file
        with _as_peer_lost():
            for connection in self._sockets.values():
                socket.send_fds(connection, [b"."], [file])
            for peer, connection in self._sockets.items():
                if not (received := socket.recv_fds(connection, 1, 1)[1]):
                    raise PeerLostError(f"rank {peer} has left")
                yield peer, received[0]

    def close(self) -> None:
        """Shut the sockets down, which wakes anyone waiting at either end. Any thread may call this."""
        for connection in self._sockets.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _add(self, peer: int, connection: socket.socket) -> socket.socket:
        connection.settimeout(None)  # Ignore the process's default timeout.
        weakref.finalize(self, connection.close)
        self._sockets[peer] = connection
        return connection


@contextmanager
def _as_peer_lost() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerLostError(str(error)) from None
