"""Finds out which columns `predict_step` takes and gives, by running it on a worker's own task."""

import copy
import logging
from dataclasses import dataclass

import pyarrow as pa

from raytrainer._core.secrets import redact
from raytrainer._data.columns import to_arrow
from raytrainer._engine.replica import Columns, Replica

log = logging.getLogger(__name__)

# Each column costs a prediction without it. In wider data, all columns count as optional.
_MAX_COLUMNS_TRIED = 200


@dataclass(frozen=True)
class ModelColumns:
    inputs: pa.Schema
    """The training data's columns, in the types that `collate` gets."""
    outputs: pa.Schema
    required: frozenset[str]
    """The inputs without which the prediction fails."""


def find_model_columns(replica: Replica, sample: Columns) -> ModelColumns:
    rows = len(next(iter(sample.values())))

    def predict(without: str | None = None) -> Columns:
        columns = {name: column for name, column in sample.items() if name != without}
        outputs = replica.predict(0, rows, copy.deepcopy(columns))  # `collate` may change its argument.
        replica.stopwatch.lap("validate")
        return outputs

    def is_required(name: str) -> bool:
        try:
            predict(without=name)
        except Exception:
            return True
        return False

    replica.task.eval()
    try:
        outputs = _schema_of(predict())
        required = frozenset(filter(is_required, sample if len(sample) <= _MAX_COLUMNS_TRIED else ()))
    finally:
        replica.task.train()
    return ModelColumns(_schema_of(sample), outputs, required)


def warn_of_no_signature(cause: Exception) -> None:
    log.warning(
        "The MLflow model gets no signature, so Unity Catalog would refuse it. For one, predict_step must work on "
        "the training data's columns. %s",
        redact(str(cause) or type(cause).__name__),
    )


def _schema_of(columns: Columns) -> pa.Schema:
    return pa.schema({name: to_arrow(column).type for name, column in columns.items()})
