"""What `mlflow.pyfunc.load_model` runs. Logged models name this module, so it never moves.

A model's data folder holds the pickled `make_task`, the weights, and their settings with a format version.
"""

import json
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from raytrainer._checkpoint.format import checksum
from raytrainer._checkpoint.trained import Trained
from raytrainer._data.columns import to_arrow
from raytrainer._driver.predictor import Predictor
from raytrainer._engine.device import borrowed_process, choose_device
from raytrainer._errors import CheckpointError, DataError

_VERSION = 1
_TASK, _WEIGHTS, _SETTINGS = "task.pkl", "weights.safetensors", "settings.json"
_ONE_AT_A_TIME = threading.Lock()  # a server has many threads, and torch has one seed and one default dtype


def write_data(folder: Path, pickled_task: bytes, trained: Trained) -> None:
    folder.mkdir()
    (folder / _TASK).write_bytes(pickled_task)
    (folder / _WEIGHTS).write_bytes(trained.weights)
    settings = {"version": _VERSION, "checksum": checksum(trained.weights), "plan": trained.settings}
    (folder / _SETTINGS).write_text(json.dumps(settings))


class _Model:
    def __init__(self, folder: Path) -> None:
        settings, weights = json.loads((folder / _SETTINGS).read_text()), (folder / _WEIGHTS).read_bytes()
        if settings["version"] > _VERSION:
            raise CheckpointError(f"The model has format version {settings['version']}. Upgrade raytrainer.")
        if checksum(weights) != settings["checksum"]:
            raise CheckpointError(f"{folder / _WEIGHTS} fails its checksum. Fetch or log the model again.")
        trained, make_task = Trained(weights, settings["plan"]), pickle.loads((folder / _TASK).read_bytes())
        self._device, self._dtype = choose_device("auto"), vars(torch)[trained.settings["dtype"]]
        self._threads = 1 if trained.settings["bitwise"] else torch.get_num_threads()
        with self._as_trained():
            self._predictor = Predictor(make_task, trained, trained.plan(), self._device)

    def predict(self, rows: Any, params: Any = None) -> Any:
        """A pandas frame, or a dict of columns, to a frame of `predict_step`'s outputs."""
        is_frame = hasattr(rows, "iloc")
        try:
            table = pa.table(rows if is_frame else {name: to_arrow(column) for name, column in rows.items()})
        except (AttributeError, TypeError, ValueError) as error:
            raise DataError(
                f"The model can't read this {type(rows).__name__}: {error}. Pass a pandas frame, or a dict of "
                "columns that have one length."
            ) from None
        with self._as_trained():
            outputs = self._predictor(table).to_pandas()
        return outputs.set_axis(rows.index) if is_frame else outputs

    @contextmanager
    def _as_trained(self) -> Iterator[None]:
        with _ONE_AT_A_TIME, borrowed_process(self._device):
            before = torch.get_default_dtype()
            torch.set_default_dtype(self._dtype)
            torch.set_num_threads(self._threads)
            try:
                yield
            finally:
                torch.set_default_dtype(before)


def _load_pyfunc(path: str) -> _Model:
    return _Model(Path(path))
