"""A run ends even where MLflow keeps refusing one thing and takes the rest."""

import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from raytrainer._tracking.mlflow import sender
from raytrainer._tracking.mlflow.artifacts import Artifacts
from raytrainer._tracking.mlflow.run import MlflowRun
from support.plain import weights
from support.tasks import Mlp, table

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(scope="module")
def uri(tmp_path_factory, new_mlflow_database):
    return new_mlflow_database(tmp_path_factory.mktemp("mlflow") / "tracked.db")


@pytest.fixture
def tracked(fit, uri, monkeypatch, request):
    monkeypatch.setattr(sender, "_BATCH_SECONDS", 0.05)
    monkeypatch.setattr(sender, "_MAX_RETRY_SECONDS", 0.05)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return partial(fit, Mlp, table(), epochs=1, track=True, name="run", experiment=request.node.name)


def test_a_refused_file_ends_the_wait_and_the_next_run_sends_only_the_rest(tracked, monkeypatch, caplog):
    upload, sent, refused = Artifacts.upload, Counter(), {"manifest.json"}

    def upload_unless_refused(artifacts, file, folder):
        if file.name in refused:
            raise OSError("413 Request Entity Too Large")
        upload(artifacts, file, folder)
        sent[file.name] += 1

    monkeypatch.setattr(Artifacts, "upload", upload_unless_refused)
    tracked()
    assert "413 Request Entity Too Large" in caplog.text
    assert caplog.text.count("running it again under the name 'run'") == 1

    refused.clear()
    result = tracked()
    assert sent == Counter(file.name for file in Path(result.checkpoint).iterdir())


def test_a_file_that_arrived_in_part_is_sent_again(tracked, uri):
    result = tracked()
    (copy,) = Path(uri.removeprefix("sqlite:///")).parent.glob(f"**/{result.run_id}/**/step-*")
    (copy / "manifest.json").unlink()
    (copy / "part-00000.safetensors").write_bytes(b"half")
    tracked()
    assert weights(Mlp, f"runs:/{result.run_id}").keys() == weights(Mlp, result.checkpoint).keys()


def test_a_try_that_began_before_the_runs_end_is_not_the_last(monkeypatch):
    def refuse(_):
        tries.append(queue.is_worth_waiting_for(3600))
        if len(tries) == 5:
            queue.hurry()
        if len(tries) == 6:
            queue.stop()
            done.set()
        raise ValueError

    monkeypatch.setattr(sender, "_BATCH_SECONDS", 0)
    tries, done, queue = [], threading.Event(), sender.Sender("points", object, lambda _: None)
    queue.submit(None, refuse)
    queue.start()
    done.wait()
    assert tries[-1]


def test_a_refused_model_ends_the_wait(tracked, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("403 Forbidden")

    monkeypatch.setattr(MlflowRun, "log_model", refuse)
    tracked(log_model=True)
    assert "403 Forbidden" in caplog.text
    assert caplog.text.count("running it again under the name 'run'") == 1
