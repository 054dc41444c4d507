"""Turns a table of rows into a table of predictions, wherever it runs."""

from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa
import torch

from raytrainer._checkpoint.trained import TrainedModel
from raytrainer._comm.group import Group
from raytrainer._core.errors import DataError, TaskError
from raytrainer._core.settings import Plan
from raytrainer._core.task_errors import as_task_error, is_out_of_memory, missing_column_hint
from raytrainer._data.columns import in_arrow_types, to_arrow, to_numpy
from raytrainer._data.training_schema import TrainingSchema
from raytrainer._data.value_types import check_types, converted, types_of
from raytrainer._engine.replica import Replica
from raytrainer._engine.stopwatch import Stopwatch
from raytrainer._engine.task import Task
from raytrainer._worker.scorer import trained_task


def check_kept(kept: Sequence[str], columns: Sequence[str]) -> None:
    if missing := [name for name in kept if name not in columns]:
        raise DataError(f"keep_columns names {missing}, but the data has only these: {list(columns)}.")


class Predictor:
    def __init__(
        self,
        make_task: Callable[[], Task],
        trained: TrainedModel,
        plan: Plan,
        device: torch.device,
        kept: Sequence[str] = (),
    ) -> None:
        with as_task_error(lambda: "The task, while it was built and loaded,"):
            task = trained_task(make_task, trained, plan, device)
        self._replica = Replica(task, plan, device, Group(), Stopwatch())
        self._size, self._kept = plan.batch_size, list(kept)
        self._types = TrainingSchema.of(trained.data).types

    def __call__(self, table: pa.Table, first_row: int = 0) -> pa.Table:
        """`first_row` places the table in its data set, which seeds its micro-batches."""
        check_kept(self._kept, table.column_names)
        check_types(types_of(table), self._types, "prediction")
        parts = [
            self._predict(table.slice(start, self._size), (first_row + start) // self._size)
            for start in range(0, table.num_rows, self._size)
        ]
        try:
            return pa.concat_tables(parts, promote_options="permissive") if parts else pa.table({})
        except pa.ArrowException as error:
            raise TaskError(f"predict_step's columns change their type: {error}. Keep each to one.") from None

    def _predict(self, rows: pa.Table, index: int) -> pa.Table:
        names = rows.column_names
        columns = converted({name: to_numpy(rows[name].combine_chunks()) for name in names}, self._types)
        with as_task_error(lambda: "The task, predicting,", partial(_hint, names)):
            outputs = self._replica.predict(index, rows.num_rows, columns)
        table = {name: in_arrow_types(rows[name].combine_chunks()) for name in self._kept}
        for name, values in outputs.items():
            if name in table:
                raise TaskError(
                    f"predict_step returns {name!r}, which keep_columns names too. Rename the output."
                )
            try:
                table[name] = to_arrow(values)
            except (pa.ArrowException, TypeError, ValueError) as error:
                raise TaskError(
                    f"predict_step's {name!r} can't become a column: {error}. Return numbers, text or lists of them."
                ) from None
        return pa.table(table)


def _hint(columns: Sequence[str], error: Exception) -> str | None:
    return (
        "Pass a lower micro_batch_size." if is_out_of_memory(error) else missing_column_hint(error, columns)
    )
