"""One MLflow run for each run name, with one value for each key and step."""

import json
import shlex
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import raytrainer as rt
from raytrainer._core.secrets import redact_param
from support.mlflow import artifact_names, assert_mirrors, only_run
from support.plain import interrupted, weights
from support.pool import Fault
from support.processes import wait_until
from support.tasks import Mlp, Noisy, table


@pytest.fixture(scope="module")
def uri(tmp_path_factory, new_mlflow_database):
    return new_mlflow_database(tmp_path_factory.mktemp("mlflow") / "tracked.db")


@pytest.fixture
def tracked(fit, uri, request):
    return partial(fit, track=True, tracking_uri=uri, experiment=request.node.name, name="it's a run")


@pytest.fixture
def the_run(uri, request):
    return lambda: only_run(MlflowClient(uri), request.node.name)


def test_params_metrics_status_and_the_kept_checkpoints_are_recorded(tracked, the_run, uri, monkeypatch):
    params = {"depth": 3, "db": {"password": "hunter2", "url": "postgres://me:hunter2@db/x"}}
    result = tracked(Noisy, table(), table(9), epochs=4, checkpoint_every=1, workers=2, params=params)
    run, client = the_run(), MlflowClient(uri)
    assert (run.info.run_id, run.info.run_name, run.info.status) == (result.run_id, "it's a run", "FINISHED")
    wanted = {
        "depth": "3",
        "plan.batch_size": "12",
        "optimizer.default.class": "AdamW",
        "data.train.rows": "50",
    }
    assert wanted.items() <= run.data.params.items()
    assert "hunter2" not in str(run.data.params) + Path(result.checkpoint, "manifest.json").read_text()
    assert_mirrors(client, result)
    kept = {folder.name for folder in Path(result.checkpoint).parent.iterdir()}
    assert artifact_names(client, result.run_id) == kept
    assert len(kept) <= 3

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    address = f"runs:/{result.run_id}/checkpoints/{Path(result.best_checkpoint).name}"
    torch.testing.assert_close(
        weights(Noisy, address), weights(Noisy, result.best_checkpoint), atol=0, rtol=0
    )
    with pytest.raises(rt.CheckpointError, match="Can't fetch"):
        rt.load(Noisy, f"runs:/{result.run_id}/checkpoints/none")


def test_a_death_after_a_checkpoint_and_a_signal_leave_one_clean_run(tracked, the_run, uri):
    def crash(event):
        if event.step == 17:
            raise RuntimeError("gone")

    def await_running(event):
        if isinstance(event, rt.events.RunStarted):
            wait_until(lambda: the_run().info.status == "RUNNING", "the run to be reopened")

    run = partial(tracked, Noisy, table(), table(9), epochs=5, checkpoint_every=10, monitor="valid/accuracy")
    with pytest.raises(rt.TaskError):
        run(callbacks=[crash], bitwise=True)
    assert the_run().info.status == "FAILED"
    interrupted(run, 19, workers=2, bitwise=True)
    assert (killed := the_run()).info.status == "KILLED"
    result = run(workers=3, callbacks=[await_running], bitwise=True)
    assert (the_run().info.status, the_run().info.end_time > killed.info.end_time) == ("FINISHED", True)
    assert_mirrors(MlflowClient(uri), result)


def test_after_a_restore_from_an_older_checkpoint_the_new_ones_are_the_newest(tracked, fit, uri, monkeypatch):
    run = partial(tracked, Mlp, table(), epochs=4, keep_last=9)
    oldest, *_ = [interrupted(run, step) for step in (3, 6, 9)]
    shutil.rmtree(fit.storage)
    result = run(resume_from=f"runs:/{oldest.run_id}/checkpoints/{Path(oldest.checkpoint).name}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    torch.testing.assert_close(weights(Mlp, f"runs:/{result.run_id}"), weights(Mlp, result.checkpoint))


def test_a_longer_run_keeps_its_first_params_and_adds_the_new(tracked, the_run):
    for epochs in (1, 3, 3):
        tracked(Mlp, table(), epochs=epochs)
    limits = {key: value for key, value in the_run().data.params.items() if "epochs" in key}
    assert limits == {"plan.epochs": "1", "plan.epochs.from_step_5": "3"}


def test_a_run_that_was_not_tracked_is_caught_up_from_its_history(tracked, uri):
    assert tracked(Mlp, table(), track=False).run_id is None
    assert_mirrors(MlflowClient(uri), tracked(Mlp, table()))


def test_a_run_that_never_saved_and_starts_over_differently_gets_curves_of_its_own(tracked, uri):
    with pytest.raises(rt.TaskError):
        tracked(Mlp, table(), callbacks=[lambda event: 1 / (event.step - 3)])
    assert_mirrors(MlflowClient(uri), tracked(partial(Mlp, width=4), table()))


def test_names_that_mlflow_refuses_are_mapped_and_stay_apart(tracked, the_run):
    class Odd(Mlp):
        def compute_loss(self, batch):
            odd = {"acc@1": 1, "acc#1": 2, "../up": 3, "a//b": 4, "x" * 300: 5, "huge": float("inf")}
            return {"loss": super().compute_loss(batch), **odd}

    tracked(Odd, table(), steps=1, params={"a[0]": None})
    values = [v for k, v in the_run().data.metrics.items() if "_epoch" not in k and k.startswith("train/")]
    assert {1, 2, 3, 4, 5} <= set(values)
    assert max(values) > 1e300


def test_the_default_store_is_embedded_and_its_ui_command_is_printed(fit, tmp_path, monkeypatch, capsys):
    home = tmp_path / "my home?"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    result = fit(Mlp, table(), track=True)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "MLflow:" in line]
    *_, verb, flag, uri = shlex.split(line)
    assert (verb, flag) == ("ui", "--backend-store-uri")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my home?", "runs"]
    assert list((home / ".raytrainer" / "mlartifacts").rglob("manifest.json"))
    assert only_run(MlflowClient(uri), "raytrainer").info.run_id == result.run_id


def test_the_environment_names_the_store_and_the_experiment(fit, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
    result = fit(Mlp, table(), track=True)
    assert only_run(MlflowClient(uri), "from the environment").info.run_id == result.run_id


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("hf_token", "abc", "***"),
        ("AWS_SECRET_ACCESS_KEY", "abc", "***"),
        (
            "data",
            "s3://key:a/b@bucket/x?region=eu&session_token=abc",
            "s3://bucket/x?region=eu&session_token=***",
        ),
        ("pad_token", "<pad>", "<pad>"),
        ("tokenizer", "gpt2", "gpt2"),
    ],
)
def test_secrets_are_hidden_and_other_params_are_not(name, value, stored):
    assert redact_param(name, value) == stored


def test_a_recovery_is_recorded_with_the_worker_count_and_the_useful_share(tracked, the_run, uri):
    result = tracked(Mlp, table(), workers=(1, 2), bitwise=True, faults=[Fault(6, "kill", (0,))])
    data = the_run().data
    assert json.loads(data.tags["raytrainer.recovery.1"]) == asdict(result.recoveries[0])
    assert (data.metrics["perf/workers"], 0 < data.metrics["perf/useful_share"] < 1) == (1, True)
    assert_mirrors(MlflowClient(uri), result)


def test_the_environments_secrets_reach_no_param_and_no_error(tracked, the_run, monkeypatch):
    def leak(event):
        if isinstance(event, rt.events.Validated):
            raise PermissionError("0123456789abcdef is not valid for https://me:hunter2@hub/models")

    monkeypatch.setenv("ANY_TOKEN", "0123456789abcdef")
    with pytest.raises(rt.TaskError, match=r"\*\*\* is not valid for https://hub/models") as failure:
        tracked(Mlp, table(), table(9), params={"login": "0123456789abcdef"}, callbacks=[leak])
    assert "hunter2" not in str(failure.value)
    assert the_run().data.params["login"] == "***"


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        *((name, "xoxb-2f9c1d77e0a4b6c3", "***") for name in ("wandb_token", "openai_key", "slackToken")),
        *(
            (name, "open sesame", "***")
            for name in ("dbPassword", "password_db", "clientSecret", "passphrase")
        ),
        ("password", 12345678, "***"),
        ("passes", 3, 3),
        ("eos_token", "<|end_of_text_2|>", "<|end_of_text_2|>"),
        ("label_key", "target", "target"),
        ("secretary", "Jones", "Jones"),
        ("credentials_file", "/etc/keys.json", "/etc/keys.json"),
        ("uri", "https://TOKEN123@mlflow.example/x@1", "https://mlflow.example/x@1"),
        ("uri", "postgresql://u:p@ss@db/x", "postgresql://db/x"),
        ("uri", "s3://key:sec/ret@bucket/x", "s3://bucket/x"),
        ("uri", "ftp://host:2121/runs/lr@0.1", "ftp://host:2121/runs/lr@0.1"),
        ("uri", "abfs://container@account/x", "abfs://container@account/x"),
    ],
)
def test_secrets_are_told_from_settings_that_look_like_them(name, value, stored):
    assert redact_param(name, value) == stored


@pytest.mark.parametrize("name", ["PGPASSWORD", "AZURE_STORAGE_KEY", "AZURE_STORAGE_CONNECTION_STRING"])
def test_the_environments_secrets_are_redacted_from_errors(name, monkeypatch):
    monkeypatch.setenv(name, "Eby8vdM02xNOcqFlqUwJ==")
    assert str(rt.ConfigError("refused Eby8vdM02xNOcqFlqUwJ==")) == "refused ***"
