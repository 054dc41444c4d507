"""The names of experiments on Databricks. Nothing here makes a request."""

import pytest

import raytrainer as rt
from raytrainer._tracking.mlflow.destination import Destination
from raytrainer._tracking.mlflow.tracker import Tracker
from support.tasks import Mlp, table


@pytest.mark.parametrize(
    "uri", ["databricks", "databricks://profile", "https://example.cloud.databricks.com"]
)
@pytest.mark.parametrize("experiment", [None, "Users/me/trial", "/Shared/", "//Shared/trial"])
def test_a_name_that_is_no_absolute_path_is_refused_at_once(fit, monkeypatch, uri, experiment):
    monkeypatch.delattr(Tracker, "__init__")  # so that a missing check fails the test before any request
    with pytest.raises(rt.ConfigError, match=r"needs an absolute path .* Set Run\.experiment"):
        fit(Mlp, table(), track=True, tracking_uri=uri, experiment=experiment)
    assert not fit.storage.exists()


@pytest.mark.parametrize(
    ("uri", "given", "used"),
    [
        ("databricks", "/Users/me@example.com/my trial", "/Users/me@example.com/my trial"),
        ("databricks", "/Workspace/Shared/trial", "/Shared/trial"),
        ("http://databricks:5000", "trial", "trial"),
        ("http://mlflow:5000", "/Workspace/Shared/trial", "/Workspace/Shared/trial"),
    ],
)
def test_a_name_is_used_as_its_store_finds_it(uri, given, used):
    assert Destination.of(rt.Run(tracking_uri=uri, experiment=given)).for_logging().experiment == used


def test_reading_a_checkpoint_needs_no_experiment(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    assert Destination.of(rt.Run()).uri == "databricks"
