"""Waits for gloo on a thread of its own, which the caller can walk away from.

When a connection breaks, gloo forgets the message that was half way. Nothing wakes a wait for it, and after a
collective the backend's destructor blocks too. So that thread does both, and stays behind with that one message.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from raytrainer._comm.backends import NEVER
from raytrainer._core.errors import PeerLostError


class Waiter:
    def __init__(self) -> None:
        self._works, self._outcomes = SimpleQueue[Any](), SimpleQueue[Any]()
        self._failure: str | None = None
        weakref.finalize(self, _dismiss, self._works).atexit = False

    def start(self, connect: Callable[[], Any]) -> Any:
        """Returns a proxy of the backend that `connect` makes. Its peer may die while it listens, too."""
        threading.Thread(
            target=_serve, args=(connect, self._works, self._outcomes), name="raytrainer-gloo", daemon=True
        ).start()
        return self._next_outcome()

    def arrivals(self, works: Sequence[Any]) -> Iterator[None]:
        """Yields once for each."""
        for work in works:
            self._works.put(work)
        for _ in works:
            yield self._next_outcome()

    def abandon(self, cause: str) -> None:
        """From any thread."""
        self._outcomes.put(cause)

    def _next_outcome(self) -> Any:
        """A failure is final, so that no late outcome passes for another's."""
        if isinstance(outcome := self._failure or self._outcomes.get(), str):
            self._failure = outcome
            raise PeerLostError(outcome)
        return outcome


def _serve(connect: Callable[[], Any], works: SimpleQueue[Any], outcomes: SimpleQueue[Any]) -> None:
    try:
        gloo = connect()
    except Exception as error:
        outcomes.put(f"could not connect to the other workers: {error}")
        return
    outcomes.put(weakref.proxy(gloo))
    for outcome in map(_outcome, iter(works.get, None)):  # no variable keeps a finished message's memory
        outcomes.put(outcome)


def _outcome(work: Any) -> str | None:
    try:
        work.wait(NEVER)  # send and receive ignore the backend's default
    except Exception as error:
        return f"gloo: {error}"
    return None


def _dismiss(works: SimpleQueue[Any]) -> None:
    with contextlib.suppress(Empty):
        while True:
            works.get_nowait()
    works.put(None)
