"""Checkpoints on their way to a real server with proxied artifacts, and back."""

import shutil
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import raytrainer as rt
from raytrainer._tracking.mlflow import sender
from raytrainer._tracking.mlflow.artifacts import Artifacts
from support.mlflow import artifact_names, assert_mirrors, only_run
from support.plain import assert_same_run, interrupted, weights
from support.pool import split_settings
from support.processes import wait_until
from support.tasks import Noisy, table


@pytest.fixture
def fit(tmp_path, server, request):
    def fit(task=Noisy, callbacks=(), **settings):
        tracking = {"track": True, "tracking_uri": server.uri, "experiment": request.node.name}
        usual = {"bitwise": True, "name": "run", "epochs": 4, "monitor": "valid/loss", "mode": "max"}
        settings = split_settings(tmp_path / "runs", usual | tracking | settings)
        return rt.fit(task, table(), table(9), callbacks=callbacks, **settings)

    return fit


@pytest.mark.usefixtures("forked_workers")
def test_a_run_whose_storage_is_lost_goes_on_from_mlflow_with_its_best(fit, server, tmp_path, request):
    class Secluded(Noisy):  # defined here, so that the worker doesn't import this module
        def collate(self, columns):
            assert "mlflow" not in sys.modules
            return super().collate(columns)

    begun = interrupted(fit, 13)
    shutil.rmtree(tmp_path / "runs")
    result, calm = (
        fit(Secluded, resume_from=f"runs:/{begun.run_id}", workers=1),
        fit(name="calm", track=False),
    )
    assert result.best_checkpoint == begun.best_checkpoint != begun.checkpoint
    assert_same_run(result, calm, Noisy, tolerance=0)
    client = MlflowClient(server.uri)
    assert only_run(client, request.node.name).info.run_id == begun.run_id
    assert_mirrors(client, result)
    assert Path(result.best_checkpoint).name in artifact_names(client, begun.run_id)


def test_mlflow_mends_a_run_whose_checkpoints_are_all_damaged(fit, tmp_path):
    begun = interrupted(fit, 13)
    for part in (tmp_path / "runs").rglob("part-*"):
        part.write_bytes(b"")
    with pytest.raises(rt.CheckpointError, match="none is left whole"):
        fit()
    assert_same_run(
        fit(resume_from=f"runs:/{begun.run_id}"), fit(name="calm", track=False), Noisy, tolerance=0
    )


def test_other_runs_and_load_start_from_a_named_checkpoint(fit, server, tmp_path, monkeypatch):
    first = fit()
    best = f"runs:/{first.run_id}/checkpoints/{Path(first.best_checkpoint).name}"
    forked = fit(name="fork", resume_from=best)
    assert forked.run_id != first.run_id
    torch.testing.assert_close(
        weights(Noisy, forked.checkpoint), weights(Noisy, first.checkpoint), atol=0, rtol=0
    )
    tune = partial(fit, name=None, track=False)
    assert_same_run(
        tune(initial_weights=best), tune(initial_weights=first.best_checkpoint), Noisy, tolerance=0
    )
    assert not list((tmp_path / "runs").rglob(".probe*"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    torch.testing.assert_close(weights(Noisy, best), weights(Noisy, first.best_checkpoint), atol=0, rtol=0)
    with pytest.raises(
        rt.CheckpointError, match=f"whole checkpoints in MLflow are: {Path(first.checkpoint).name}"
    ):
        rt.load(Noisy, f"runs:/{first.run_id}/checkpoints/last")
    with pytest.raises(rt.CheckpointError, match="Can't fetch runs:/0123"):
        fit(name="none", resume_from="runs:/0123")


def test_going_back_to_an_older_checkpoint_deletes_no_later_one_from_mlflow(fit, server, tmp_path):
    first = fit()
    shutil.rmtree(tmp_path / "runs")
    interrupted(fit, 6, resume_from=f"runs:/{first.run_id}/checkpoints/{Path(first.best_checkpoint).name}")
    assert Path(first.checkpoint).name in artifact_names(MlflowClient(server.uri), first.run_id)


def test_an_upload_slower_than_retention_ends_whole_and_skips_to_the_newest(
    fit, server, tmp_path, monkeypatch
):
    uploads, free, upload = [], threading.Event(), Artifacts.upload

    def slowly(artifacts, file, folder):
        uploads.append(file)
        assert free.wait(120)
        upload(artifacts, file, folder)

    def hold_the_first_upload_to_the_end(event):
        if isinstance(event, rt.events.CheckpointSaved):
            wait_until(lambda: uploads, "an upload")
        if isinstance(event, rt.events.RunEnded):
            free.set()

    monkeypatch.setattr(sender, "_BATCH_SECONDS", 0.05)
    monkeypatch.setattr(Artifacts, "upload", slowly)
    result = fit(checkpoint_every=1, keep_last=1, mode="min", callbacks=[hold_the_first_upload_to_the_end])
    kept = {folder.name for folder in (tmp_path / "runs" / "run" / "checkpoints").iterdir()}
    whole = [Path(file.path).parent.name for file in uploads if file.name == "manifest.json"]
    assert whole[0].startswith("step-00000001")
    assert whole[1] == Path(result.checkpoint).name
    assert set(whole[1:]) == kept == artifact_names(MlflowClient(server.uri), result.run_id)
