import gc
import math
import os
import secrets
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from raytrainer._driver import pacing
from support.pool import Pool

pytest_plugins = ["support.timeouts"] if find_spec("psutil") else []  # the gpu tests run without it


def pytest_configure(config):
    """Keep Ray and MLflow off the network and out of the real home, here and in every child process."""
    scratch = tempfile.mkdtemp(prefix="rt.", dir="/tmp")  # short: Ray puts Unix sockets under it
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "FORCE_COLOR", "COLUMNS"):
        os.environ.pop(name, None)
    os.environ.update(
        HOME=scratch,
        RAY_TMPDIR=scratch,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(),  # one for all clusters: a process reads it only once
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled:",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
        AWS_EC2_METADATA_DISABLED="true",
        DO_NOT_TRACK="true",
        HF_HUB_OFFLINE="1",
        PYTHONPATH=os.pathsep.join(map(str, Path(__file__).parents[:2])),
    )


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk all that the test modules have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def float64():
    """float32 would hide a wrong result in its own rounding."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def eager_snapshots(monkeypatch):
    """One is due after every step. With float32, as in a real run."""
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(pacing, "_MIN_SECONDS_APART", 0)
    monkeypatch.setattr(pacing, "_MIN_SHARE_OF_TIME", math.inf)
    monkeypatch.setattr(pacing, "_MAX_SHARE_OF_TIME", math.inf)


@pytest.fixture(scope="session")
def pool():
    with Pool(4) as processes:
        yield processes


@pytest.fixture(scope="session")
def fork_server():
    from support.fork_server import ForkServer  # The `gpu` tests run without its dependencies.

    with ForkServer() as server:
        yield server


@pytest.fixture
def forked_workers(fork_server):
    """Any Ray that the test starts has a new worker ready in a fraction of a second."""
    with fork_server.in_use():
        yield


@pytest.fixture(scope="session")
def new_mlflow_database(tmp_path_factory):
    """A function that puts an empty database at a path and returns its URI. A copy saves MLflow's migrations."""
    from mlflow import MlflowClient

    template = tmp_path_factory.mktemp("template") / "mlflow.db"
    MlflowClient(f"sqlite:///{template}").search_experiments()

    def copy_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return f"sqlite:///{shutil.copy(template, path)}"

    return copy_to


@pytest.fixture
def fit(pool, tmp_path, monkeypatch):
    """`rt.fit` with flat arguments, on worker processes that were started once."""
    return pool.fitter(tmp_path / "runs", monkeypatch)
