"""Which checkpoints and files MLflow gets, and which of its copies a driver may delete."""

from functools import partial
from pathlib import Path

import pytest
from mlflow import MlflowClient

import raytrainer as rt
from raytrainer._core.storage import Location
from raytrainer._tracking.mlflow.artifacts import Artifacts
from raytrainer._tracking.mlflow.destination import Destination
from raytrainer._tracking.mlflow.tracker import Tracker
from support.mlflow import artifact_names, assert_mirrors
from support.plain import interrupted, weights
from support.tasks import Mlp, table


@pytest.fixture
def client(tmp_path, new_mlflow_database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := new_mlflow_database(tmp_path / "mlflow.db"))
    return MlflowClient(uri)


@pytest.fixture
def tracked(fit, client):
    """The loss falls, so the first validation stays the best."""
    settings = {"monitor": "valid/loss", "mode": "max", "epochs": 4, "checkpoint_every": 2, "keep_last": 3}
    return partial(fit, Mlp, table(), table(), track=True, name="run", **settings)


def best_and_last(result):
    return {Path(result.best_checkpoint).name, Path(result.checkpoint).name}


def test_best_and_last_uploads_just_those_when_a_run_is_interrupted_or_ends(tracked, client, monkeypatch):
    upload, sent = Artifacts.upload_checkpoint, []
    monkeypatch.setattr(
        Artifacts, "upload_checkpoint", lambda self, *args: (sent.append(args[0].name), upload(self, *args))
    )
    run = partial(tracked, log_checkpoints="best_and_last")
    begun = interrupted(run, 13)
    assert artifact_names(client, begun.run_id) == best_and_last(begun) == set(sent)
    result = run()
    assert artifact_names(client, result.run_id) == best_and_last(result)
    assert sorted(sent) == sorted(best_and_last(begun) | best_and_last(result))
    assert len(sent) == 3
    assert weights(Mlp, f"runs:/{result.run_id}").keys() == weights(Mlp, result.checkpoint).keys()
    with pytest.raises(rt.CheckpointError, match="sends only its best and its last checkpoint"):
        rt.load(Mlp, f"runs:/{result.run_id}/checkpoints/{Path(begun.checkpoint).name}")


def test_none_uploads_no_checkpoint_and_the_remedy_in_the_error_works(tracked, client, fit):
    result = tracked(log_checkpoints="none")
    assert artifact_names(client, result.run_id) == set()
    assert_mirrors(client, result)
    with pytest.raises(rt.CheckpointError, match="log_checkpoints='none', so it sends no") as refusal:
        rt.load(Mlp, f"runs:/{result.run_id}")
    assert str(fit.storage / "run") in str(refusal.value)
    tracked(log_checkpoints="kept")
    assert len(artifact_names(client, result.run_id)) == 4
    tracked(log_checkpoints="none", epochs=5)
    assert len(artifact_names(client, result.run_id)) == 4


def test_another_value_is_refused():
    with pytest.raises(rt.ConfigError, match="'kept' or 'best_and_last' or 'none'"):
        rt.Run(log_checkpoints=False)


def test_a_file_that_is_attached_again_ends_with_its_last_content(tracked, client, tmp_path, monkeypatch):
    def attach_a_table(tracker, points):
        logged(tracker, points)
        for step in {point.step for point in points if point.key == "valid/loss"}:
            (tmp_path / "table.json").write_text(str(step))
            tracker.attached(Location.parse(tmp_path / "table.json"), "tables/valid")

    logged = Tracker.logged
    monkeypatch.setattr(Tracker, "logged", attach_a_table)
    result = tracked()
    assert Path(client.download_artifacts(result.run_id, "tables/valid/table.json")).read_text() == "20"


@pytest.mark.parametrize("whole", [True, False])
def test_an_older_driver_deletes_no_copy_of_a_later_attempt(tmp_path, whole):
    earlier = ["step-00000003-1.ffffffff-9", "step-00000008-9.bbbbbbbb-1"]
    kept = "step-00000010-9.bbbbbbbb-2"
    later = ["step-00000004-10.aaaaaaaa-1", "step-00000010-10.aaaaaaaa-2", "step-00000002-9.cccccccc-1"]
    for name in [*earlier, kept, *later]:
        (folder := tmp_path / "checkpoints" / name).mkdir(parents=True)
        (folder / ("manifest.json" if whole or name == kept else "part-00000.safetensors")).touch()
    Artifacts(tmp_path.as_uri(), Destination(f"sqlite:///{tmp_path}/unused.db", "")).prune([kept])
    assert {folder.name for folder in (tmp_path / "checkpoints").iterdir()} == {kept, *later}
