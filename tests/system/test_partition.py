"""A node behind a link that is cut. The whole cluster lives in network namespaces of the test's own."""

import os
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch

import raytrainer as rt
from support.nodes import Director, Nodes, Unhurried
from support.plain import assert_same_run
from support.pool import split_settings
from support.processes import Child, can_make_namespaces, is_running, wait_until
from support.requirements import require
from support.tasks import table

pytestmark = pytest.mark.slow

INSIDE = "RAYTRAINER_TEST_OWN_NETWORK"
HEAD, FAR = "10.77.0.1", "10.77.0.2"


def ip(command, within=()):
    subprocess.run([*within, "ip", *command.split()], check=True)


def test_a_node_that_is_cut_off_is_put_out_and_cannot_come_back(tmp_path, monkeypatch, request):
    if INSIDE not in os.environ:
        require(can_make_namespaces(), "root, iproute2 and util-linux")
        command = [
            "unshare",
            "--net",
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            request.node.nodeid,
        ]
        with Child(command, tmp_path / "log", env=os.environ | {INSIDE: "1"}) as inner:
            assert inner.process.wait() == 0, inner.output
        return

    def script(run):
        yield lambda event: len(run.workers) == 2
        yield run.steps()
        (cut_off,) = [worker for worker in run.workers if nodes.holding(worker) is far_node]
        ip("link set near nomaster")  # packets vanish, and nobody is told
        yield run.size(1)
        assert is_running(cut_off)
        ip("link set near master bridge0")
        yield run.steps(5)
        wait_until(lambda: not is_running(cut_off), "the late worker to be ended")

    def fit(callbacks=(), **settings):
        settings = split_settings(tmp_path / "runs", {"bitwise": True, "shuffle": True, **settings})
        return rt.fit(task, table(2400), table(50), callbacks=callbacks, **settings)

    torch.set_default_dtype(torch.float32)
    task = partial(Unhurried, tmp_path)
    with Child(["unshare", "--net", "sleep", "600"], tmp_path / "holder") as holder:
        wait_until(lambda: psutil.Process(holder.process.pid).name() == "sleep", "the namespace")
        far = ["nsenter", f"--net=/proc/{holder.process.pid}/ns/net"]
        ip("link add bridge0 type bridge")
        ip(f"link add near type veth peer name far netns {holder.process.pid}")
        ip("link set near master bridge0 up")
        for device, address, within in [("bridge0", HEAD, ()), ("far", FAR, far)]:
            ip(f"address add {address}/24 dev {device}", within)
            ip(f"link set {device} up", within)
            ip("link set lo up", within)
        with Nodes(monkeypatch, HEAD) as nodes:
            nodes.add(host=HEAD)
            far_node = nodes.add(host=FAR, within=far)
            director = Director(script, tmp_path, monkeypatch)
            result = fit([director], workers=(1, 2), hang_timeout=5)
    assert director.finished
    assert any(f"the worker on {FAR}" in recovery.cause for recovery in result.recoveries)
    assert_same_run(result, fit(), task, tolerance=0)
