"""The result that `fit` returns."""

from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """One change of the worker group, after a failure or a planned resize."""

    step: int
    """The step from which training continued."""
    cause: str
    workers_before: int
    workers_after: int
    steps_replayed: int
    seconds_lost: float
    """The pause, plus the time that the replayed steps had taken."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a run: why it ended, its metrics and its checkpoints."""

    reason: str
    """Why the run ended: "completed", a callback's reason, or the signal."""
    steps: int
    epochs: int
    """The number of finished epochs."""
    metrics: dict[str, float]
    """The last value of each metric."""
    history: pa.Table = field(repr=False)
    """Every recorded point, in the columns step, epoch, key and value."""
    checkpoint: str | None
    best_checkpoint: str | None
    run_id: str | None
    """The id of the MLflow run, if the run is tracked."""
    recoveries: tuple[Recovery, ...]
