"""A test that times out shows logs and stacks. A second pytest runs the tests that do."""

import os
import re
import sys

import pytest

from support.processes import Child
from support.requirements import require

STUCK = """
import os, signal, subprocess, sys, threading, time

def stuck_in_a_thread():
    print("the child's last words", flush=True)
    time.sleep(600)

def frozen_orphan():
    os.kill(os.getpid(), signal.SIGSTOP)

if sys.argv[1:] == ["orphan"]:
    frozen_orphan()
elif sys.argv[1:] == ["parent"]:
    orphan = subprocess.Popen([sys.executable, __file__, "orphan"])
    os.waitpid(orphan.pid, os.WUNTRACED)
    with open("orphan", "w") as file:
        file.write(str(orphan.pid))
else:
    subprocess.run([sys.executable, __file__, "parent"])
    threading.Thread(target=stuck_in_a_thread).start()
"""
TESTS = """
import os, signal, sys, time
from pathlib import Path
import pytest
from support.processes import Child, wait_until

@pytest.fixture
def child():
    child = Child([sys.executable, "stuck.py"], "log")
    child.wait_for("last words")
    Path("job.log").write_text("the job's own log")
    child.logs.append(Path("job.log"))
    yield child
    os.kill(int(Path("orphan").read_text()), signal.SIGKILL)

@pytest.mark.timeout(0.1, func_only=True)
def test_limit(child):
    with child:
        time.sleep(600)

def test_condition(child):
    with child:
        wait_until(lambda: False, "nothing", seconds=0)

def test_exit(child):
    with child:
        child.process.wait(0.1)

def test_other_failure(child):
    with child:
        assert False
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """What pytest prints for each test, by its name."""
    folder = tmp_path_factory.mktemp("timeouts")
    (folder / "stuck.py").write_text(STUCK)
    (folder / "test_stuck.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "support.timeouts", "--tb=short"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    with Child(command, folder / "output", cwd=folder, env=env) as inner:
        assert inner.process.wait(120) == pytest.ExitCode.TESTS_FAILED, inner.output
    _, *parts = re.split(r"^_+ (test_\w+) _+$", inner.output, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("test", ["test_limit", "test_condition", "test_exit"])
def test_each_kind_of_timeout_shows_the_logs_and_every_stack(failures, test):
    report = failures[test].partition("Logs and stacks at the timeout")[2]
    assert report.count("the child's last words") == 1, failures[test]  # not the earlier tests' children too
    assert "the job's own log" in report
    assert re.search(r"stopped: .* orphan\n", report), report
    if "Permission Denied" in report:
        require(False, "permission to read other processes' memory, as root has")
    for function in (test, "stuck_in_a_thread", "frozen_orphan"):
        assert f" {function} (" in report, report


def test_another_failure_shows_none(failures):
    assert "Logs and stacks" not in failures["test_other_failure"]
