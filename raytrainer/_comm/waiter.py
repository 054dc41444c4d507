"""Waits for gloo on a background thread, so that the caller can abandon the wait.

When a connection breaks, gloo never completes the message that was in flight. A wait for that message blocks
forever, and after a collective so does the backend's destructor. The background thread does both, so only that
thread and that message are leaked.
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
    """Owns a gloo backend on a background thread, and waits there for its operations."""

    def __init__(self) -> None:
        self._works, self._outcomes = SimpleQueue[Any](), SimpleQueue[Any]()
        self._failure: str | None = None
        weakref.finalize(self, _stop_thread, self._works).atexit = False

    def start(self, connect: Callable[[], Any]) -> Any:
        """Call `connect` on the thread, where it too can be abandoned, and return a weak proxy of its backend."""
        threading.Thread(
            target=_serve, args=(connect, self._works, self._outcomes), name="raytrainer-gloo", daemon=True
        ).start()
        return self._next_outcome()

    def arrivals(self, works: Sequence[Any]) -> Iterator[None]:
        """Wait for `works` in order, and yield as each one completes."""
        for work in works:
            self._works.put(work)
        for _ in works:
            yield self._next_outcome()

    def abandon(self, cause: str) -> None:
        """Make the current or next wait raise `PeerLostError`. Any thread may call this."""
        self._outcomes.put(cause)

    def _next_outcome(self) -> Any:
        """Wait for the next result. A failure is permanent, so a late result is never taken for a newer one."""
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
    # Using `map` leaves no variable that would keep a finished message in memory.
    for outcome in map(_outcome, iter(works.get, None)):
        outcomes.put(outcome)


def _outcome(work: Any) -> str | None:
    try:
        work.wait(NEVER)  # Send and receive ignore the backend's default timeout.
    except Exception as error:
        return f"gloo: {error}"
    return None


def _stop_thread(works: SimpleQueue[Any]) -> None:
    with contextlib.suppress(Empty):
        while True:
            works.get_nowait()
    works.put(None)
