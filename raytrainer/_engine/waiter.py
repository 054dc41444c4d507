"""Waits for gloo on a thread of its own, which the caller can walk away from.

When a connection breaks, gloo forgets the message that was half way. Nothing wakes a wait for it, and after a
collective the backend's destructor blocks too. So that thread does both, and stays behind with that one message.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from raytrainer._engine.backends import NEVER
from raytrainer._errors import PeerLostError


class Waiter:
    def __init__(self, gloo: Any) -> None:
        """Pass the only reference."""
        self.gloo = weakref.proxy(gloo)
        self._works, self._outcomes = SimpleQueue[Any](), SimpleQueue[str | None]()
        self._failure: str | None = None
        threading.Thread(
            target=_serve, args=(gloo, self._works, self._outcomes), name="raytrainer-gloo", daemon=True
        ).start()
        weakref.finalize(self, _dismiss, self._works).atexit = False

    def arrivals(self, works: Sequence[Any]) -> Iterator[None]:
        """Yields once for each. A failure is final, so that no late outcome passes for another's."""
        for work in works:
            self._works.put(work)
        for _ in works:
            self._failure = self._failure or self._outcomes.get()
            if self._failure:
                raise PeerLostError(self._failure)
            yield

    def abandon(self, cause: str) -> None:
        """From any thread."""
        self._outcomes.put(cause)


def _serve(_gloo: Any, works: SimpleQueue[Any], outcomes: SimpleQueue[str | None]) -> None:
    for outcome in map(_outcome, iter(works.get, None)):  # no variable keeps a finished message's memory
        outcomes.put(outcome)


def _outcome(work: Any) -> str | None:
    try:
        work.wait(NEVER)  # send and receive ignore the backend's default
    except RuntimeError as error:
        return f"gloo: {error}"
    return None


def _dismiss(works: SimpleQueue[Any]) -> None:
    with contextlib.suppress(Empty):
        while True:
            works.get_nowait()
    works.put(None)
