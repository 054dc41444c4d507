"""What inference needs of a checkpoint, in one piece that travels: workers then need no storage."""

from dataclasses import dataclass, field
from typing import Any, Self

from raytrainer._checkpoint.format import Checkpoint
from raytrainer._checkpoint.parts import Parts, serialize
from raytrainer._core.errors import ConfigError
from raytrainer._core.settings import Plan
from raytrainer._core.state import MODULE_VERSIONS, RESIZED_BUFFERS, fetch_present, fetch_whole

_SETTINGS = ("micro_batch_size", "precision", "seed", "bitwise", "dtype")


@dataclass(frozen=True)
class TrainedModel:
    weights: bytes = field(repr=False)
    """A part that holds the model alone."""
    settings: dict[str, Any]
    """Those of the plan that shape a forward pass."""
    data: dict[str, Any] = field(default_factory=dict)
    """The fingerprint of the training data."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        saved, fingerprint = checkpoint.state(), checkpoint.manifest["facts"]
        notes = fetch_present(saved, [MODULE_VERSIONS, RESIZED_BUFFERS])
        weights = bytes(serialize(notes | fetch_whole(saved, saved.under("model"))))
        return cls(
            weights, {name: fingerprint[f"plan.{name}"] for name in _SETTINGS}, fingerprint["data.train"]
        )

    def state(self) -> Parts:
        return Parts.of(self.weights)

    def plan(self, micro_batch_size: int | None = None, precision: Any = None) -> Plan:
        """One pass over the data. What is unset stays as it was in training."""
        if precision not in (None, "fp32", "bf16", "fp16"):
            raise ConfigError(f"precision is {precision!r}. It must be 'fp32', 'bf16', 'fp16' or None.")
        rows = self.settings["micro_batch_size"] if micro_batch_size is None else micro_batch_size
        try:
            return Plan(
                batch_size=rows,
                micro_batch_size=rows,
                epochs=1,
                shuffle=False,
                seed=self.settings["seed"],
                precision=None if precision == "fp32" else precision or self.settings["precision"],
                bitwise=self.settings["bitwise"],
            )
        except ConfigError:
            raise ConfigError(
                f"micro_batch_size is {rows!r}. It must be a whole number of 1 or more."
            ) from None
