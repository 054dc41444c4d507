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

import psutil

ROOT = Path(__file__).parents[2]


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
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(every)
    return value


def die_once(marker):
    with contextlib.suppress(FileNotFoundError):
        marker.unlink()
        psutil.Process().kill()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Child:
    """A command in a session of its own, with its output in a file."""

    def __init__(self, command, log, **options):
        self.log = Path(log)
        with self.log.open("w") as output:
            self.process = psutil.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )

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

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output, self.output


def can_make_namespaces():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    return (
        tools
        and subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode == 0
    )
