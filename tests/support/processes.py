"""Real processes that a test starts, and ends by their ids."""

import contextlib
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from typing import ClassVar

import psutil

ROOT = Path(__file__).parents[2]
timeout_listeners = []
"""Functions to call when a wait times out, before its exception ends the processes that it waited for."""


def program(name):
    return str(Path(sys.executable).with_name(name))


def free_port():
    return free_ports(1)[0]


def free_ports(count):
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def python_without_raytrainer(folder):
    """A new environment that sees every other package of this one. Returns its interpreter."""
    venv.create(folder, symlinks=True)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files aren't read
    return Path(folder, "bin", "python")


def wait_until(condition, what, seconds=120, every=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() >= deadline:
            _announce_timeout()
            raise AssertionError(f"timed out waiting for {what}")
        time.sleep(every)
    return value


def _announce_timeout():
    for listener in timeout_listeners:
        listener()


def die_once(marker):
    with contextlib.suppress(FileNotFoundError):
        marker.unlink()
        psutil.Process().kill()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _Popen(psutil.Popen):
    def wait(self, timeout=None):
        try:
            return super().wait(timeout)
        except psutil.TimeoutExpired:
            _announce_timeout()
            raise


class Child:
    """A command in a session of its own, with its output in a file."""

    live: ClassVar[list["Child"]] = []
    """Those not yet killed. One that has ended by itself stays, since its log may explain a timeout."""

    def __init__(self, command, log, **options):
        self.log = Path(log)
        self.logs = [self.log]
        """The files that a timeout's report shows."""
        with self.log.open("w") as output:
            self.process = _Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        Child.live.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self.log.read_text()

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def send_all(self, number):
        family = self.family()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def kill(self):
        family = self.send_all(9)
        self.process.wait()
        wait_until(lambda: not any(map(is_running, family)), "killed processes to end")
        with contextlib.suppress(ValueError):
            Child.live.remove(self)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output, self.output


def can_make_namespaces():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    return (
        tools
        and subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode == 0
    )
