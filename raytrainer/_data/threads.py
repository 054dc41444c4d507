"""Loader threads, used again and again.

glibc gives each new thread another heap, and a worker keeps freed memory. With a new thread for each run of
steps, its memory would grow until every heap had held a loader's buffers.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Work = Callable[[], None]

_idle: list[SimpleQueue[Work]] = []
os.register_at_fork(after_in_child=_idle.clear)


def on_a_spare_thread(work: Work) -> None:
    """It never waits for earlier work, which may be stuck on a lost block."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="raytrainer-loader", daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Work]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
