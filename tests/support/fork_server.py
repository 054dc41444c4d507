"""Starts Ray's worker processes by forking one process that has already imported torch and Ray.

Those imports take seconds, and are most of what a test with Ray actors would otherwise spend. The raylet still
starts a process for each worker: the launcher, in `launcher/sitecustomize.py`. The worker takes over the
launcher's arguments, environment and output, and each ends when the other does.
"""

import fcntl
import gc
import importlib.metadata
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from support.processes import Child, is_running

_ADDRESS = "RAYTRAINER_TEST_FORK_SERVER"
_READY = "The fork server is ready"
_PRELOADED = [
    "pandas",
    "pyarrow.parquet",
    "raytrainer._api.fit",
    "sklearn.metrics",
    "torch._dynamo",
    "torchmetrics",
]
# Older releases read a worker's job from the environment when they are imported.
if tuple(map(int, importlib.metadata.version("ray").split(".")[:2])) >= (2, 61):
    _PRELOADED += ["ray._private.workers.default_worker", "ray.data", "ray.train", "raytrainer._ray.launcher"]


class ForkServer:
    """Its workers are in its own network namespace, and import the checkout's raytrainer."""

    def __init__(self):
        folder = Path(tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix=""))
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).with_name("launcher"))])
        self._env = {_ADDRESS: str(folder / "socket"), "PYTHONPATH": path}
        # A worker's title is written over the command line, so that must be long enough.
        command = [sys.executable, "-m", __name__, folder / "socket", " " * 200]
        self.child = Child(command, folder / "log")

    def __enter__(self):
        try:
            self.child.wait_for(_READY)
        except BaseException:
            self.child.kill()
            raise
        return self

    def __exit__(self, *_):
        self.child.kill()

    @contextmanager
    def in_use(self):
        """Ray nodes that start inside, here or in a child process, fork their workers for as long as they live."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self._env.items():
                patch.setenv(name, value)
            yield


def ray_processes(title):
    """The running workers of this test session whose actor or task has a name that starts so."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if is_running(process) and process.name().startswith(f"ray::{title}"):
                found.append(process)
    return found


def launcher_of(process):
    """The process that the raylet started for this worker. That is the worker itself unless it was forked."""
    if _ADDRESS in os.environ and (note := Path(os.environ[_ADDRESS]).with_name(str(process.pid))).exists():
        return psutil.Process(int(note.read_text()))
    return process


def _await_launcher(address):
    """Returns in each forked child, with its connection, and never in the server."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(_READY, flush=True)
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def _die_with(launcher):
    """The kernel sends SIGKILL when the connection closes, which also ends a worker that is suspended."""
    fcntl.fcntl(launcher, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(launcher, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(launcher, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([launcher], [], [], 0)[0]:
        os._exit(1)


def _become_worker(launcher, address):
    os.setsid()  # The raylet kills a worker's whole process group.
    _, streams, _, _ = socket.recv_fds(launcher, 1, 3)
    with launcher.makefile() as lines:
        request = json.loads(lines.readline())
    _die_with(launcher)
    Path(address).with_name(str(os.getpid())).write_text(str(request["pid"]))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    for name in os.environ.keys() - request["env"].keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in request["env"].items() if os.getenv(name) != value})
    sys.argv, sys.path[:] = request["argv"], [os.path.dirname(request["argv"][0]), *request["path"]]
    # Workers that shared a random state would hide randomness that no seed reaches.
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    _become_worker(_await_launcher(sys.argv[1]), sys.argv[1])
