"""`ray job submit` to real nodes with token auth and a head without CPUs."""

import importlib
import json
import os
import re
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from mlflow import MlflowClient

import raytrainer as rt
from support.mlflow import artifact_names, only_run
from support.nodes import Nodes
from support.plain import curve, weights
from support.processes import ROOT, is_running, python_without_raytrainer, wait_until
from support.submitted import Submitted
from support.tasks import table

pytestmark = pytest.mark.slow

EPOCHS = 8  # the first job is stopped in its second or third
NOISE = r"INFO|WARN|Warning|Traceback|pid=|\x1b|\r"


def copy_of(folder, *names):
    for name in names:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def slow_down(job):
    """So that the job can't end before the test has stopped it."""
    entry = 'if __name__ == "__main__":'
    pause = (
        "import time\nDigits.run_step = lambda task, step: (time.sleep(0.3), rt.Task.run_step(task, step))\n"
    )
    before, after = job.read_text().split(entry)
    job.write_text(before + pause + entry + after)


@pytest.mark.timeout(400)
def test_a_job_outlives_a_node_a_stop_and_its_cluster(s3, server, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAINER_STORAGE", "s3://bucket/submitted")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.delenv("PYTHONPATH")
    command = ["python", "jobs/digits.py", "--plan.bitwise", f"--plan.epochs={EPOCHS}"]
    command += ["--cluster.workers", "1", "2", "--run.name=digits", "--run.experiment=submitted"]

    bare = python_without_raytrainer(tmp_path / "bare")
    with monkeypatch.context() as patch, Nodes(patch, jobs=True, python=bare) as nodes:
        workers = [nodes.add(), nodes.add()]
        shipped = copy_of(tmp_path / "shipped", "jobs", "raytrainer")
        slow_down(shipped / "jobs" / "digits.py")
        first = Submitted(nodes, shipped, *command)
        first.wait_for("(on|to) 2 workers.*valid/")
        workers[0].process.terminate()
        first.wait_for(r"was given notice\. 0 steps to replay")
        committed = "bucket/submitted/digits/committed"
        wait_until(lambda: s3.files.get_file_info(committed).is_file, "a save", every=0.1)
        first.stop()
        assert first.outcome()[0] == "STOPPED"

    with monkeypatch.context() as patch, Nodes(patch, jobs=True) as nodes:
        second = Submitted(nodes, copy_of(tmp_path / "installed", "jobs"), *command)
        second.wait_for("Run digits")
        nodes.add(cpus=2)
        assert second.outcome() == ("SUCCEEDED", 0), second.log

        torch.set_default_dtype(torch.float32)
        digits = importlib.import_module("digits")
        plan = rt.Plan(batch_size=64, micro_batch_size=16, epochs=EPOCHS, bitwise=True)
        calm = digits.main(
            plan=plan, cluster=rt.Cluster(workers=0), run=rt.Run(storage=tmp_path, track=False)
        )
        assert second.child.process.wait(60) == 0, second.child.output
    assert 0 < int(re.search(r"Going on from step (\d+)", second.log)[1]) < calm.steps

    client = MlflowClient(server.uri)
    run = only_run(client, "submitted")
    stored = re.search(r"last checkpoint: (\S+)", second.log)[1]
    for checkpoint in (stored, f"runs:/{run.info.run_id}"):
        found, expected = (weights(lambda: digits.Digits(0), each) for each in (checkpoint, calm.checkpoint))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert run.info.status == "FINISHED"
    for key in ("train/loss", "valid/loss"):
        points = sorted(client.get_metric_history(run.info.run_id, key), key=lambda point: point.step)
        assert len(points) >= EPOCHS
        assert [point.value for point in points] == curve(calm, key)
    files = s3.contents("submitted")
    kept = {name.split("/")[4] for name in files if "/checkpoints/" in name}
    assert stored.rpartition("/")[2] in kept
    assert artifact_names(client, run.info.run_id) == kept
    assert not [name for name in files if ".probe" in name]

    for job in (first, second):
        _, own_output = re.split("Running entrypoint for job .*\n", job.log)
        assert own_output.startswith("Run digits\n"), job.log
        assert not re.search(NOISE, own_output), job.log
    records = {"first log": first.log, "second log": second.log, "MLflow": json.dumps(run.to_dictionary())}
    assert all(
        "s3://bucket/submitted" in text for text in records.values()
    )  # where a key would be, if anywhere
    for name, content in (files | {name: text.encode() for name, text in records.items()}).items():
        for secret in (s3.key, s3.secret, os.environ["RAY_AUTH_TOKEN"]):
            assert secret.encode() not in content, name


JOB = """
import raytrainer as rt
from neighbour import Slow

def main(run: rt.Run, workers: int = 1, patience: int = 99, data: str = "rows.parquet"):
    plan, stopper = rt.Plan(batch_size=12, epochs=999), rt.EarlyStopping("valid/loss", patience=patience, min_delta=9)
    rt.fit(Slow, data, data, plan=plan, cluster=rt.Cluster(workers=workers), run=run, callbacks=[stopper])

rt.launch(main)
"""
NEIGHBOUR = """
import os, time
from support.tasks import Mlp

class Slow(Mlp):
    def run_step(self, step):
        assert __file__.startswith(os.getcwd()), "this is another node's copy"
        time.sleep(0.1)
        super().run_step(step)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "code").mkdir()
    (folder / "code" / "job.py").write_text(JOB)
    (folder / "code" / "neighbour.py").write_text(NEIGHBOUR)
    pq.write_table(table(), folder / "rows.parquet")
    with pytest.MonkeyPatch.context() as patch, Nodes(patch, jobs=True) as nodes:
        nodes.add(cpus=2)
        yield nodes, folder


@pytest.fixture
def submit(cluster, tmp_path):
    def submit(*flags, env=None):
        options = ["--working-dir=.", f"--runtime-env-json={json.dumps({'env_vars': env or {}})}"]
        flags = ["--run.no-track", f"--run.storage={tmp_path}", "--run.checkpoint-every=9999", *flags]
        return Submitted(*cluster, "python", "code/job.py", *flags, flags=options)

    return submit


def saved_where_it_stopped(log):
    steps = re.search(r"Stopped: .*\((\d+) steps", log)[1]
    return re.search(rf"last checkpoint: .*step-0*{steps}-", log)


def test_exit_statuses_tell_early_stopping_failure_and_bad_settings_apart(submit):
    early = submit("--workers=0", "--patience=1")
    missing = submit("--workers=0", "--data=missing.parquet")
    temporary = submit("--run.storage=runs")
    assert early.outcome() == ("SUCCEEDED", 0), early.log
    assert "no Run.name, so a retry would start afresh" in early.log
    assert missing.outcome() == ("FAILED", 1)
    assert re.search("DataError: .*missing.parquet", missing.log), missing.log
    assert temporary.outcome() == ("FAILED", 2)
    assert "which Ray deletes after the job" in temporary.log


def test_a_longer_stop_and_a_preempted_head_each_leave_a_fresh_checkpoint(submit, cluster):
    """It ends the cluster, so it comes last."""
    stopped = submit("--run.name=run", env={"RAY_JOB_STOP_WAIT_TIME_S": "60"})
    stopped.wait_for("valid/loss")
    stopped.stop()
    assert stopped.outcome()[0] == "STOPPED"
    assert saved_where_it_stopped(stopped.log), stopped.log

    preempted = submit("--run.name=run")
    preempted.wait_for("Going on from step.*valid/loss")
    head = cluster[0].head
    (raylet,) = [process for process in head.family() if is_running(process) and process.name() == "raylet"]
    head.process.terminate()
    supervisor = head.log.parent / "session_latest" / "logs" / "jobs" / f"supervisor-{preempted.id}.log"
    # Ray keeps the head for its whole notice of 30 s, however soon the job ends.
    wait_until(
        lambda: "exited with code" in supervisor.read_text() or not is_running(raylet), "the job to end"
    )
    assert "interrupted by a notice to the driver's node" in preempted.log
    assert saved_where_it_stopped(preempted.log), preempted.log
    assert "exited with code 75" in supervisor.read_text()
