"""Forks a process that shares nothing with its parent but a copy of its memory, and one socket."""

import contextvars
import ctypes
import faulthandler
import gc
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

import torch

from raytrainer._core.background import in_background

CAN_FORK = sys.platform == "linux"
"""macOS's system libraries don't survive a fork, and it has no way to end a process with its parent."""

_PR_SET_PDEATHSIG = 1
_EXIT_TIMEOUT_SECONDS = 5


class ForkedProcess:
    """Runs `serve` in a child. The kernel kills the child when the thread that made it ends."""

    def __init__(self, serve: Callable[[socket.socket], None]) -> None:
        self.connection, childs_end = socket.socketpair()
        self.connection.settimeout(None)  # The program may have set a default.
        childs_end.settimeout(None)
        parent, threads, collects = os.getpid(), torch.get_num_threads(), gc.isenabled()
        prctl = ctypes.CDLL(None).prctl
        gc.disable()  # The child must never free the parent's garbage, which may hold GPU memory or files.
        try:
            self._pid = os.fork()
            if self._pid == 0:
                prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                if os.getppid() == parent:
                    _isolate(childs_end)
                    _run_on_new_thread(lambda: serve(childs_end), threads)
        finally:
            if os.getpid() != parent:
                os._exit(0)
            childs_end.close()
            if collects:
                gc.enable()

    def kill(self) -> None:
        """A thread that waits on the connection sees it end."""
        for kill in (os.killpg, os.kill):  # The group has what the child started, once the child has made it.
            with suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)
        self.connection.shutdown(socket.SHUT_RDWR)
        # A process that is stuck in a network file system can't even die.
        wait([in_background(lambda: os.waitpid(self._pid, 0))], _EXIT_TIMEOUT_SECONDS)


def _isolate(connection: socket.socket) -> None:
    gc.freeze()
    gc.enable()
    # Closing them would free their numbers, and an old file object would then read some new file.
    unusable = os.open(os.devnull, os.O_PATH)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, unusable, connection.fileno()}:
        os.dup2(unusable, descriptor, inheritable=False)
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which finishes its step first.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)


def _run_on_new_thread(work: Callable[[], None], threads: int) -> None:
    """OpenMP would wait for ever for the forking thread's pool. A new thread gets a new pool.

    So the child can use as many threads as its parent, which the bits of a sum depend on.
    """

    def run() -> None:
        torch.set_num_threads(threads)
        work()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,))
    thread.start()
    thread.join()
