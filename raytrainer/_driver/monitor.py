"""The validation metric that picks the best checkpoint, and its earlier values after a resume."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from raytrainer._checkpoint.names import step_of
from raytrainer._core.early_stopping import improves
from raytrainer._core.settings import Run
from raytrainer._driver.history import History
from raytrainer._driver.triggers import Trigger


@dataclass(frozen=True)
class Monitor:
    key: str
    mode: str

    @classmethod
    def of(cls, run: Run, prefixes: Sequence[str]) -> Self:
        """`prefixes` are those of the validation sets' metrics."""
        return cls(run.monitor or f"{next(iter(prefixes), 'valid/')}loss", run.mode)

    def best_of(self, names: Collection[str], history: History) -> tuple[str | None, float | None]:
        """The best of these checkpoints, and its value. Of equal ones the first wins, as it does in a run."""
        curve = history.curve(self.key)
        best: tuple[str | None, float | None] = None, None
        for name in sorted(names, key=step_of):
            if step_of(name) in curve and improves(value := curve[step_of(name)], best[1], self.mode):
                best = name, value
        return best

    def scheduled_values(self, history: History, every: int | str, finished_epochs: int) -> list[float]:
        """The monitored values so far, without the extra validation at the end of a finished run."""
        trigger = Trigger(every)
        ended = {step: epoch for epoch, step in history.last_steps().items() if epoch <= finished_epochs}
        return [
            value for step, value in history.curve(self.key).items() if trigger.is_due(step, ended.get(step))
        ]
