"""Unix sockets between workers on one machine. A short message takes a tenth of gloo's time."""

import os
import socket
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from raytrainer._errors import PeerLostError

LARGEST_FRAME = 1 << 14
"""All send before any receives, so two of these must fit a socket's buffer."""


class Links:
    def __init__(self, rank: int) -> None:
        self._rank, self._sockets = rank, dict[int, socket.socket]()

    @classmethod
    def connect(cls, rank: int, address: str, share: Callable[[Any], list[Any]]) -> Self | None:
        """All workers call it together. None unless each reaches all the others."""
        allowed = sys.platform == "linux" and os.environ.get("RAYTRAINER_SHARED_MEMORY") != "0"
        addresses, names = zip(*share((allowed and address, f"\0raytrainer-{uuid.uuid4().hex}")), strict=True)
        if not allowed or set(addresses) != {address}:
            return None
        links = cls(rank)
        with socket.socket(socket.AF_UNIX) as listener, _guarded():
            listener.bind(names[rank])
            listener.listen(len(names))
            share("listening")
            for peer in range(rank):
                links._add(peer, socket.socket(socket.AF_UNIX)).bind(f"{names[rank]}-{peer}")
            failed = any(link.connect_ex(names[peer]) for peer, link in links._sockets.items())
            if any(share(failed)):  # as between containers that have the same address
                return None
            callers = {f"{names[peer]}-{rank}".encode(): peer for peer in range(rank + 1, len(names))}
            while callers:  # they are all in the backlog by now
                link, caller = listener.accept()
                if caller in callers:
                    links._add(callers.pop(caller), link)
        return links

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

    def trade(self, file: int) -> list[int]:
        """Every rank's file descriptor, for this one's."""
        files = {self._rank: file}
        with _guarded():
            for link in self._sockets.values():
                socket.send_fds(link, [b"."], [file])
            for peer, link in self._sockets.items():
                if not (received := socket.recv_fds(link, 1, 1)[1]):
                    raise PeerLostError(f"rank {peer} has left")
                files[peer] = received[0]
        return [files[rank] for rank in sorted(files)]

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
