"""Decides whether an update may be applied. All workers see the same numbers, so they decide alike."""

import math
from dataclasses import dataclass

from raytrainer._core.errors import NoUpdatesError, TaskError

REMEDY = "Check the data for missing values, lower the learning rate, or set Plan(on_nonfinite='skip')."
_MAX_SKIPS_IN_A_ROW = 100
_FIRST_FP16_SCALE = 2.0**16
_UPDATES_BEFORE_DOUBLING = 2000


@dataclass
class LossScalerState:
    loss_scale: float = _FIRST_FP16_SCALE
    good_updates: int = 0
    skips: int = 0


class LossScaler:
    def __init__(self, fp16: bool, skip_nonfinite: bool) -> None:
        self._fp16, self._skip_nonfinite = fp16, skip_nonfinite
        self.state = LossScalerState()

    @property
    def may_skip(self) -> bool:
        return self._fp16 or self._skip_nonfinite

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale if self._fp16 else 1.0

    def reason_to_skip(
        self, step: int, loss: float | None, grad_norm: float, nonfinite: str | None
    ) -> str | None:
        """Why the update must be skipped, if it must. Raises where the run has to end.

        `nonfinite` names a buffer or weight in which the step would put a NaN or an infinity.
        """
        state = self.state
        if loss is None:
            return self._skip("all its rows have a loss weight of 0")
        if math.isfinite(loss) and math.isfinite(grad_norm):
            if nonfinite and self._skip_nonfinite:
                return self._skip(f"{nonfinite} would no longer be finite")
            if nonfinite:
                raise TaskError(
                    f"Step {step} would leave {nonfinite} not finite, so it was not applied. {REMEDY}"
                )
            state.skips, state.good_updates = 0, state.good_updates + 1
            if self._fp16 and state.good_updates % _UPDATES_BEFORE_DOUBLING == 0:
                state.loss_scale *= 2
            return None
        if self._fp16 and math.isfinite(loss) and state.loss_scale > 1:
            state.loss_scale, state.good_updates = state.loss_scale / 2, 0
            return self._skip("its fp16 gradient overflowed")
        if self._skip_nonfinite:
            return self._skip("its loss or gradient is not finite")
        raise TaskError(
            f"Step {step} has a loss of {loss:g} and a gradient norm of {grad_norm:g}, so it was not applied. "
            f"{REMEDY}"
        )

    def _skip(self, why: str) -> str:
        self.state.skips += 1
        if self.state.skips >= _MAX_SKIPS_IN_A_ROW:
            raise NoUpdatesError(
                f"{self.state.skips} steps in a row made no update, the last because {why}. "
                "Check the data, the loss weights and the learning rate."
            )
        return why
