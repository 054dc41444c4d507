"""The drill passes a task that keeps the promise, and catches one that doesn't."""

import re

import pytest

from support.processes import ROOT, Child, program

pytestmark = pytest.mark.slow

FORGETFUL = """
import raytrainer as rt
from support.tasks import Mlp, table

class Forgetful(Mlp):
    calls = 0  # state that no checkpoint holds

    def compute_loss(self, batch):
        self.calls += 1
        return super().compute_loss(batch) / self.calls

rt.fit(Forgetful, table(), plan=rt.Plan(batch_size=10, micro_batch_size=5, epochs=4))
raise AssertionError("the job went on")
"""

STAGGERED = """
import itertools, os, time
from contextlib import suppress

import ray
import raytrainer as rt
from support.tasks import Mlp, table

TICKET = os.path.join(os.path.dirname(__file__), "ticket")

def take_ticket():
    for number in itertools.count():
        with suppress(FileExistsError):
            os.mkdir(f"{TICKET} {number}")
            return number

def make_task():
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id() and take_ticket() % 2:
        time.sleep(4)  # every other worker starts slowly
    return Mlp()

rt.fit(make_task, table(), plan=rt.Plan(batch_size=10, micro_batch_size=5, epochs=4))
"""


def drilled(tmp_path, *arguments):
    with Child([program("raytrainer"), "drill", *arguments], tmp_path / "log") as drill:
        return drill.process.wait(280), drill.output


def test_the_digits_job_passes_and_leaves_nothing_stored(tmp_path):
    flags = ["--plan.epochs", "3", "--run.storage", tmp_path / "runs", "--cluster.device", "cpu"]
    status, output = drilled(tmp_path, ROOT / "jobs" / "digits.py", *flags)
    calm, shaken = re.findall(r"weights ([0-9a-f]{16})", output)
    assert (status, shaken) == (0, calm)
    assert re.findall(r"(kill|freeze|drain|add) ", output) == ["kill", "add", "freeze", "add", "drain", "add"]
    assert "raylet" not in output
    assert list((tmp_path / "runs").iterdir()) == []


def test_a_fully_sharded_job_passes(tmp_path):
    flags = ["--plan.epochs", "3", "--cluster.workers", "3", "--cluster.device", "cpu"]
    status, output = drilled(tmp_path, ROOT / "benchmarks" / "contenders" / "soak_job.py", *flags)
    calm, shaken = re.findall(r"weights ([0-9a-f]{16})", output)
    assert (status, shaken) == (0, calm)
    assert {"kill", "freeze", "drain", "add"} <= set(output.split())


def test_a_worker_that_starts_late_adds_nothing_to_the_schedule(tmp_path):
    (tmp_path / "job.py").write_text(STAGGERED)
    status, output = drilled(tmp_path, "--faults", "1", tmp_path / "job.py")
    assert (status, re.findall(r"(kill|add) ", output)) == (0, ["kill", "add"])
    assert (tmp_path / "ticket 1").exists()


@pytest.mark.usefixtures("forked_workers")
def test_a_task_with_hidden_state_fails(tmp_path):
    (tmp_path / "job.py").write_text(FORGETFUL)
    status, output = drilled(tmp_path, "--faults", "1", tmp_path / "job.py")
    assert (status, "The weights DIFFER" in output, "the job went on" in output) == (1, True, False)


def test_a_file_that_never_calls_fit_is_no_success(tmp_path):
    (tmp_path / "job.py").write_text("")
    status, output = drilled(tmp_path, tmp_path / "job.py")
    assert (status, "nothing to drill" in output) == (2, True)
