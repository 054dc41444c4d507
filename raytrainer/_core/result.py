"""What a run gives back."""

from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """One regrouping of the workers, planned or not."""

    step: int
    """The step that the run went on from."""
    cause: str
    workers_before: int
    workers_after: int
    steps_replayed: int
    seconds_lost: float
    """The pause, plus the time that the replayed steps had taken."""


@dataclass(frozen=True, kw_only=True)
class Result:
    reason: str
    """Why the run ended: "completed", a callback's reason, or the signal."""
    steps: int
    epochs: int
    """Finished epochs."""
    metrics: dict[str, float]
    """The last value of each key."""
    history: pa.Table = field(repr=False)
    """Every recorded point, in the columns step, epoch, key and value."""
    checkpoint: str | None
    best_checkpoint: str | None
    run_id: str | None
    """MLflow's, where the run is tracked."""
    recoveries: tuple[Recovery, ...]
