"""Runs work on a daemon thread. Unlike an executor's thread, it never keeps the process from exiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # Ray raises SystemExit in waiting threads when it shuts down.
            future.set_exception(error)

    threading.Thread(target=run, name="raytrainer-background", daemon=True).start()
    return future
