"""Whatever a real MLflow server refuses or never answers, the rest of the run arrives."""

import logging
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES

import raytrainer as rt
from raytrainer._tracking.mlflow import sender, tracker
from support.mlflow import artifact_names, assert_mirrors
from support.pool import split_settings
from support.processes import wait_until
from support.proxy import HANG, FaultyProxy
from support.tasks import Mlp, table


@pytest.fixture
def proxy(server):
    with FaultyProxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def client(server):
    return MlflowClient(server.uri)


@pytest.fixture
def fit(tmp_path, proxy, request, monkeypatch):
    monkeypatch.setattr(sender, "_BATCH_SECONDS", 0.05)
    # A run that waited out its patience would now fail by the test's timeout.
    monkeypatch.setattr(tracker, "_FLUSH_SECONDS", 3600)
    monkeypatch.setattr(tracker, "_QUIET_SECONDS", 3600)

    def fit(callbacks=(), **settings):
        usual = {"track": True, "tracking_uri": proxy.uri, "experiment": request.node.name, "name": "run"}
        settings = split_settings(tmp_path, usual | {"micro_batch_size": 12} | settings)
        return rt.fit(Mlp, table(600), callbacks=callbacks, **settings)

    return fit


def warnings_in(caplog):
    records = [record for record in caplog.records if record.name.startswith("raytrainer")]
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def assert_finished_with_every_point(client, result):
    assert client.get_run(result.run_id).info.status == "FINISHED"
    assert len(client.get_metric_history(result.run_id, "train/loss")) == result.steps
    assert_mirrors(client, result)


@pytest.mark.parametrize(
    "extras", [{}, {"profile": True, "log_model": True}], ids=["plain", "profile and model"]
)
def test_500_to_every_upload_costs_no_point_and_gets_one_warning(fit, proxy, client, caplog, extras):
    proxy.fault = lambda method, path, body: 500 if method == "PUT" else None
    result = fit(steps=300, **extras)
    assert result.steps == 300
    assert_finished_with_every_point(client, result)
    (warning,) = warnings_in(caplog)
    assert "too many 500 error responses" in warning
    assert "under the name 'run'" in warning
    assert (
        MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() == MLFLOW_HTTP_REQUEST_MAX_RETRIES.default
    )  # for the user's calls

    proxy.fault = lambda *_: None
    assert Path(fit(steps=300).checkpoint).name in artifact_names(client, result.run_id)


@pytest.mark.parametrize("refused", [b"unwelcome", b"raytrainer.optimize"], ids=["param", "tag"])
def test_a_refused_param_or_tag_loses_nothing_else(fit, proxy, client, caplog, refused):
    proxy.fault = lambda method, path, body: 400 if method == "POST" and refused in body else None
    result = fit(steps=20, params={"unwelcome": 1, "welcome": 2})
    assert_finished_with_every_point(client, result)
    data = client.get_run(result.run_id).data
    sent = {"unwelcome", "welcome", "plan.seed", "raytrainer.optimize", "raytrainer.device"}
    assert sent - {*data.params, *data.tags} == {refused.decode()}
    assert artifact_names(client, result.run_id) == {Path(result.checkpoint).name}
    (warning,) = warnings_in(caplog)
    assert "params and tags" in warning
    assert "400" in warning


def test_refused_points_hold_up_neither_the_status_nor_a_checkpoint(fit, proxy, client, caplog):
    proxy.fault = lambda method, path, body: 400 if method == "POST" and b'"metrics"' in body else None
    result = fit(steps=20)
    assert client.get_run(result.run_id).info.status == "FINISHED"
    assert artifact_names(client, result.run_id) == {Path(result.checkpoint).name}
    assert "It lacks: points." in warnings_in(caplog)[-1]


def test_a_refused_metric_holds_up_no_other_and_a_later_attempt_sends_it(fit, proxy, client, caplog):
    proxy.fault = lambda method, path, body: 400 if method == "POST" and b"train/lr" in body else None
    result = fit(steps=30)
    assert len(client.get_metric_history(result.run_id, "train/loss")) == 30
    assert "refuses the metric 'train/lr'" in caplog.text
    assert "It lacks: points" in warnings_in(caplog)[-1]

    proxy.fault = lambda *_: None
    assert_finished_with_every_point(client, fit(steps=30))


def test_points_that_are_refused_for_a_while_all_arrive(fit, proxy, client):
    def refuse_the_first(method, path, body):
        return 400 if b'"metrics"' in body and len(proxy.faulted) < 4 else None

    proxy.fault = refuse_the_first
    assert_finished_with_every_point(client, fit(steps=30))


def test_calls_that_hang_hold_up_neither_points_nor_the_status(fit, proxy, client, caplog, monkeypatch):
    def hang(method, path, body):
        return HANG if method == "PUT" or path.endswith(("/set-tag", "/logged-models/search")) else None

    def await_the_hangs(event):
        if isinstance(event, rt.events.RunEnded):
            wait_until(lambda: len(proxy.faulted) >= 3, "a tag, the trace and a checkpoint to hang")

    def until_only_hanging_calls_are_left(self, *_):
        return self.busy and self.what in ("points", "status")

    proxy.fault = hang
    monkeypatch.setattr(sender.Sender, "is_worth_waiting_for", until_only_hanging_calls_are_left)
    result = fit(steps=60, profile=True, log_model=True, callbacks=[await_the_hangs])
    assert_finished_with_every_point(client, result)
    (warning,) = warnings_in(caplog)
    assert "It lacks: params and tags, files, checkpoints, model (no answer in time)" in warning


def test_the_wait_for_a_server_that_never_answers_ends(fit, proxy, caplog, monkeypatch):
    proxy.fault = lambda *_: HANG
    monkeypatch.setattr(tracker, "_FLUSH_SECONDS", 0.1)
    assert fit(steps=3).run_id is None
    (warning,) = warnings_in(caplog)
    assert "It lacks: status, points" in warning


@pytest.mark.parametrize("answer", [200, 403], ids=["silently", "by raising"])
def test_a_store_that_does_not_delete_gets_one_warning(fit, proxy, client, caplog, answer):
    def await_each_deletion(event):
        if isinstance(event, rt.events.CheckpointSaved):
            saved.append(Path(event.path).name)
            wait_until(lambda: len(proxy.faulted) >= len(saved) - 1, "a deletion")
            wait_until(lambda: any(f"{saved[-1]}/manifest.json" in path for path in uploads), "the upload")

    def refuse_deletions(method, path, body):
        uploads.extend([path] * (method == "PUT"))
        return answer if method == "DELETE" else None

    saved, uploads, proxy.fault = [], [], refuse_deletions
    result = fit(steps=4, checkpoint_every=1, keep_last=1, callbacks=[await_each_deletion])
    assert_finished_with_every_point(client, result)
    assert artifact_names(client, result.run_id) == set(saved)
    assert len(proxy.faulted) == 3
    (warning,) = warnings_in(caplog)
    assert "Run.log_checkpoints" in warning
    assert ("403 Client Error" in warning) == (answer == 403)
