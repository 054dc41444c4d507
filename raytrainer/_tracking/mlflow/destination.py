"""Decides which MLflow store and experiment a run goes to, without importing MLflow."""

import logging
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from raytrainer._core.errors import ConfigError
from raytrainer._core.secrets import without_credentials
from raytrainer._core.settings import Run
from raytrainer._core.working_dir import check_lasting

STORAGE_TAG, LOG_CHECKPOINTS_TAG = "raytrainer.storage", "raytrainer.log_checkpoints"
_SQLITE = "sqlite:///"
_DATABRICKS = re.compile(
    r"databricks(://|$)|https://[^/]*\.(databricks\.com|azuredatabricks\.net)(:\d+)?(/|$)"
)


def home() -> Path:
    return Path.home() / ".raytrainer"


def default_storage() -> str:
    return os.environ.get("RAYTRAINER_STORAGE") or str(home() / "runs")


def import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    quiet = "mlflow" not in sys.modules and "MLFLOW_LOGGING_LEVEL" not in os.environ
    import mlflow

    if quiet:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
    return mlflow


@dataclass(frozen=True)
class Destination:
    """An MLflow tracking URI and the name of an experiment."""

    uri: str
    experiment: str

    @classmethod
    def of(cls, run: Run) -> Self:
        default = _SQLITE + quote(str(home() / "mlflow.db"))
        uri = run.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or default
        if urlsplit(uri).scheme in ("", "file") and uri != "databricks":
            raise ConfigError(
                f"The tracking URI {uri!r} names a file store, which MLflow refuses. Use a server's "
                "address, sqlite:///path/to/mlflow.db, or Run(track=False)."
            )
        destination = cls(uri, run.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "raytrainer")
        check_lasting(str(destination.database), "The MLflow database", "Use a server, or an absolute path.")
        return destination

    def for_logging(self) -> Self:
        """Return the destination with an experiment name that the store accepts. Only writing needs one."""
        if not _DATABRICKS.match(self.uri):
            return self
        if not re.fullmatch(r"(/[^/]+)+", self.experiment):
            raise ConfigError(
                f"The MLflow experiment is named {self.experiment!r}, but Databricks needs an absolute path in "
                "the workspace. Set Run.experiment or MLFLOW_EXPERIMENT_NAME to one in a folder that exists, such "
                "as '/Users/you@example.com/raytrainer' or '/Shared/raytrainer'."
            )
        # Databricks creates an experiment under /Workspace/..., but then finds it only without that prefix.
        return replace(self, experiment=re.sub(r"^/Workspace(?=/(Users|Shared)/)", "", self.experiment))

    @property
    def database(self) -> Path | None:
        """The SQLite file of a local store, or None for any other store."""
        if not self.uri.startswith(_SQLITE):
            return None
        return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])).absolute()

    def how_to_open(self) -> str:
        if self.uri.startswith(("http://", "https://", "databricks")):
            return without_credentials(self.uri)
        beside_python = Path(sys.executable).with_name("mlflow")
        on_path = shutil.which("mlflow") == str(beside_python) or not beside_python.exists()
        program = "mlflow" if on_path else str(beside_python)
        return shlex.join([program, "ui", "--backend-store-uri", without_credentials(self.uri)])
