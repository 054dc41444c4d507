"""A pool of reusable threads for the loaders.

glibc gives each new thread its own heap, and a worker never returns freed memory to the system. A new thread
for every read would therefore make the worker's memory grow with each heap that it used.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Work = Callable[[], None]

_idle: list[SimpleQueue[Work]] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_on_reused_thread(work: Work) -> None:
    """Runs `work` on an idle thread or a new one. It never waits for earlier work, which may be stuck."""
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
