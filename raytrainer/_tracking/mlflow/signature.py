"""Builds the signature of a logged model.

Every input has the type `any`, since MLflow enforces input types, and each narrower one refuses ordinary rows:
- `double` refuses Python's integers, and `long` refuses a column with missing values.
- `string` refuses pandas' categories, and `datetime` refuses time zones.
- With an array type, MLflow takes a dict of columns for a single row. A tensor type refuses lists and optional columns.
"""

from functools import cached_property
from typing import Any

import pyarrow as pa

from raytrainer._data.columns import is_list
from raytrainer._tracking.mlflow.destination import import_mlflow
from raytrainer._worker.model_columns import ModelColumns, warn_of_no_signature

_OUTPUT_TYPES = (
    (pa.types.is_float32, "float"),
    (pa.types.is_floating, "double"),
    (pa.types.is_int32, "integer"),
    (pa.types.is_integer, "long"),
    (pa.types.is_timestamp, "datetime"),
    (pa.types.is_boolean, "boolean"),
    (pa.types.is_string, "string"),
    (pa.types.is_binary, "binary"),
)


class LoggedColumns:
    """The input schema and signature of a logged model. Both are None if its columns aren't known."""

    def __init__(self, columns: ModelColumns | None) -> None:
        self._columns = columns
        self.inputs = columns.inputs if columns else None

    @cached_property  # Caching keeps a retried upload from warning again.
    def signature(self) -> Any:
        try:
            return self._columns and _signature_of(self._columns)
        except Exception as error:
            warn_of_no_signature(error)
            return None


def _signature_of(columns: ModelColumns) -> Any:
    from mlflow.types.schema import AnyType, ColSpec, Schema

    inputs: list[Any] = [
        ColSpec(AnyType(), name, required=name in columns.required) for name in columns.inputs.names
    ]
    outputs: list[Any] = [ColSpec(_output_type(field.type), field.name) for field in columns.outputs]
    return import_mlflow().models.ModelSignature(Schema(inputs), Schema(outputs))


def _output_type(kind: pa.DataType) -> Any:
    from mlflow.types.schema import AnyType, Array, DataType, Object, Property

    if is_list(kind):
        return Array(_output_type(kind.value_type))
    if pa.types.is_struct(kind):
        return Object([Property(field.name, _output_type(field.type)) for field in kind])
    return next((DataType[name] for matches, name in _OUTPUT_TYPES if matches(kind)), AnyType())
