"""The driver, the whole cluster and the MLflow server go away, and nothing is lost or doubled."""

import signal
import sys
from functools import partial

import pytest
import torch
from mlflow import MlflowClient

import raytrainer as rt
from raytrainer._tracking.mlflow import tracker
from support.mlflow import artifact_names, assert_mirrors, only_run
from support.nodes import Nodes, Unhurried
from support.plain import assert_same_run, interrupted
from support.pool import split_settings
from support.processes import ROOT, Child, wait_until
from support.tasks import Noisy, table

JOB = """
import sys
from functools import partial
import raytrainer as rt
from support.nodes import Unhurried
from support.pool import split_settings
from support.tasks import table

folder, uri = sys.argv[1:]
settings = {"bitwise": True, "name": "run", "checkpoint_every": 25, "track": True, "tracking_uri": uri, "workers": 2}
rt.fit(partial(Unhurried, folder), table(2400), table(50), **split_settings(folder + "/runs", settings))
"""


@pytest.fixture
def fit(tmp_path):
    torch.set_default_dtype(torch.float32)

    def fit(task, rows, callbacks=(), **settings):
        settings = split_settings(tmp_path / "runs", {"bitwise": True, **settings})
        return rt.fit(task, table(rows), table(50), callbacks=callbacks, **settings)

    return fit


def test_a_server_that_freezes_mid_run_holds_no_step_up_and_gets_every_point_once(fit, server):
    def freeze_until_the_last_step(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 20:
            client = MlflowClient(server.uri)
            wait_until(lambda: client.get_experiment_by_name("frozen"), "the experiment")
            wait_until(
                lambda: client.search_runs(
                    [client.get_experiment_by_name("frozen").experiment_id], "metrics.`train/loss` > 0"
                ),
                "points",
            )
            server.child.send_all(signal.SIGSTOP)
        if isinstance(event, rt.events.RunEnded):
            server.child.send_all(signal.SIGCONT)

    result = fit(
        Noisy, 2400, [freeze_until_the_last_step], track=True, tracking_uri=server.uri, experiment="frozen"
    )
    client = MlflowClient(server.uri)
    assert_mirrors(client, result)
    assert len(artifact_names(client, result.run_id)) == 2


def test_a_server_that_is_down_at_launch_is_caught_up_after_a_restart(fit, server, monkeypatch, caplog):
    run = partial(fit, Noisy, 120, name="run", track=True, tracking_uri=server.uri, experiment="down")
    server.child.kill()
    with monkeypatch.context() as impatient:
        impatient.setattr(tracker, "_FLUSH_SECONDS", 1)
        assert interrupted(run, 13).run_id is None
    assert "has not got all of the run" in caplog.text

    def come_back(event):
        if isinstance(event, rt.events.RunEnded):
            server.start()

    result = run(callbacks=[come_back])
    assert only_run(MlflowClient(server.uri), "down").info.status == "FINISHED"
    assert_mirrors(MlflowClient(server.uri), result)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_a_killed_cluster_and_then_a_superseded_driver_leave_the_uninterrupted_run(
    fit, server, tmp_path, monkeypatch
):
    def start_job():
        return Child([sys.executable, "-u", "-c", JOB, tmp_path, server.uri], tmp_path / "log", cwd=ROOT)

    def logged_steps():
        experiment = client.get_experiment_by_name("raytrainer")
        runs = client.search_runs([experiment.experiment_id]) if experiment else []
        return len(client.get_metric_history(runs[0].info.run_id, "train/loss")) if runs else 0

    client, task = MlflowClient(server.uri), partial(Unhurried, tmp_path)
    with monkeypatch.context() as patch, Nodes(patch) as nodes, start_job():  # all killed, past a checkpoint
        nodes.add(), nodes.add()
        wait_until(lambda: logged_steps() > 30, "steps to be logged")
    with start_job() as older:
        older.wait_for("Going on from step")

        def wait_for_the_older(event):
            if isinstance(event, rt.events.RunStarted):
                assert older.process.wait(60) == 1
                (tmp_path / "hurry").touch()

        result = fit(task, 2400, [wait_for_the_older], name="run", track=True, tracking_uri=server.uri)
    assert "A newer driver has taken over" in older.output
    assert_same_run(result, fit(task, 2400), task, tolerance=0)
    assert only_run(client, "raytrainer").info.status == "FINISHED"
    assert_mirrors(client, result)
