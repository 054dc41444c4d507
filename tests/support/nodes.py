"""A Ray cluster of real `ray start` nodes on this machine, and a run whose workers a test can strike."""

import os
import secrets
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import psutil
import ray

import raytrainer as rt
from raytrainer._ray.workers.worker_group import RayWorkerGroup
from support.fork_server import launcher_of
from support.processes import Child, free_ports, program, wait_until
from support.tasks import Noisy

LOOPBACK = "127.0.0.2"  # Ray would swap 127.0.0.1 for the machine's outside address
_STARTED = "Ray runtime started"


class Nodes:
    """A head with no CPUs, so that workers run only on the nodes that are added. `fit` will use it.

    With `jobs`, it has a dashboard to submit to.
    """

    def __init__(
        self, monkeypatch, host=LOOPBACK, *, port=None, jobs=False, python=sys.executable, flags=(), cwd=None
    ):
        any_port, client_port, dashboard_port, agent_port = free_ports(4)
        port = port or any_port
        self.address, self.dashboard = f"{host}:{port}", f"http://127.0.0.1:{dashboard_port}"
        self._children, self._python, self._cwd = [], python, cwd
        monkeypatch.setenv("RAY_ADDRESS", self.address)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex())
        options = ["--head", "--num-cpus=0", f"--port={port}", f"--ray-client-server-port={client_port}"]
        options += [f"--include-dashboard={jobs}", f"--dashboard-port={dashboard_port}"]
        self.head = self._start(host, [*options, f"--dashboard-agent-listen-port={agent_port}", *flags])
        try:
            self.head.wait_for(_STARTED)
        except BaseException:
            self.head.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in reversed(self._children):
            child.kill()

    def add(self, cpus=1, host=LOOPBACK, within=(), cwd=None):
        """Returns once the node runs. Ray ends one that is slow to start, and a run would wait for it in vain."""
        options = [f"--address={self.address}", f"--num-cpus={cpus}", "--dashboard-agent-listen-port=0"]
        (node := self._start(host, options, within, cwd)).wait_for(_STARTED)
        return node

    def holding(self, process):
        return next(child for child in self._children if launcher_of(process) in child.family())

    def remove_added(self):
        """Leaves only the head, and waits until Ray knows it."""
        while self._children[-1] is not self.head:
            self._children.pop().kill()
        with ray.init(self.address, logging_level="error"):
            wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, "Ray to miss the nodes")

    def _start(self, host, options, within=(), cwd=None):
        # Nodes that share a temp folder delete each other's files.
        folder = tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix="")
        path = f"{Path(self._python).parent}:{os.environ['PATH']}"
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "PATH": path}
        env["RAYTRAINER_SHARED_MEMORY"] = "0"  # they stand for separate machines
        command = [*within, self._python, program("ray"), "start", "--block", f"--node-ip-address={host}"]
        command += [f"--temp-dir={folder}", "--min-worker-port=0", "--max-worker-port=0"]
        command += ["--object-store-memory=200000000", *options]
        self._children.append(Child(command, f"{folder}/log", env=env, cwd=cwd or self._cwd))
        return self._children[-1]


@cache
def _await_admission(signals):
    """It is cached, so that only a new worker waits, and not a survivor that builds its task again."""
    wait_until(lambda: not (signals / "hold").exists(), "new workers to be admitted")


class Unhurried(Noisy):
    """It dawdles until a file tells it to hurry, so a run lasts exactly as long as its test needs it."""

    def __init__(self, signals):
        super().__init__()
        self.signals = Path(signals)
        _await_admission(self.signals)

    def run_step(self, step):
        if not (self.signals / "hurry").exists():
            time.sleep(0.2)
        super().run_step(step)


class Director:
    """A callback that plays a script: a generator which yields what must happen before it goes on."""

    def __init__(self, script, signals, monkeypatch):
        self.event = self.worker_group = None
        self.signals, self.finished = Path(signals), False
        self._script, self._awaited = script(self), lambda event: True
        form = RayWorkerGroup.form

        def noting_the_group(worker_group, *args):
            self.worker_group = worker_group
            return form(worker_group, *args)

        monkeypatch.setattr(RayWorkerGroup, "form", noting_the_group)

    def __call__(self, event):
        self.event = event
        if isinstance(event, rt.events.RunEnded) and self.finished:
            self.worker_group = None  # or the run's blocks would outlive it
        if not self.finished and self._awaited(event):
            self._awaited = next(self._script, None)
            if self._awaited is None:
                self.finished = True
                (self.signals / "hurry").touch()

    @property
    def workers(self):
        """Their processes, by rank."""
        return [psutil.Process(member.place.pid) for member in self.worker_group._group]

    def hold_newcomers(self):
        """Otherwise a lost worker's replacement may be ready before the survivors have regrouped."""
        (self.signals / "hold").touch()

    def admit_newcomers(self):
        (self.signals / "hold").unlink()

    def steps(self, count=10):
        """By default enough of them to span a snapshot."""
        goal = self.event.step + count
        return lambda event: isinstance(event, rt.events.StepEnded) and event.step >= goal

    def size(self, workers):
        return lambda event: isinstance(event, rt.events.Resized) and event.workers_after == workers
