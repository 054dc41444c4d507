import pytest

from support.servers import MlflowServer, S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with server.child:
        server.await_bucket()
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def server(tmp_path_factory, new_mlflow_database):
    folder = tmp_path_factory.mktemp("mlflow")
    new_mlflow_database(folder / "db")
    with MlflowServer(folder) as server:
        yield server


@pytest.fixture
def home(tmp_path, new_mlflow_database):
    """A home folder for a job's process, in which MLflow's default database already exists."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    new_mlflow_database(tmp_path / ".raytrainer" / "mlflow.db")
    return tmp_path
