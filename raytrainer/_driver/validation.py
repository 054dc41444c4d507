"""Scores the validation sets, and picks out the value that steers the run."""

from collections.abc import Mapping

from raytrainer import events
from raytrainer._callbacks import improves, monitored
from raytrainer._data.feed import View
from raytrainer._driver.crew import Crew
from raytrainer._driver.session import Session
from raytrainer._driver.worker import Worker
from raytrainer._errors import ConfigError


class Validator:
    def __init__(self, session: Session, crew: Crew, sets: Mapping[str, View]) -> None:
        """`sets` is keyed by the prefix of each set's metrics."""
        self._session, self._crew, self._sets = session, crew, sets

    def check(self, plateau: bool) -> None:
        if plateau and not self._sets:
            raise ConfigError("ReduceLROnPlateau follows validation, and there is none. Pass `valid` to fit.")

    def validate(self, *, plateau: bool) -> bool:
        """Returns whether this is the best step so far. With `plateau`, the schedulers hear the value."""
        books, run = self._session.books, self._session.run
        progress = books.progress
        if not self._sets or progress.validated_step == progress.step:
            return False
        scores = {
            prefix + name: value
            for prefix, view in self._sets.items()
            for name, value in self._crew.each(Worker.validate, prefix, view)[0].items()
        }
        progress.validated_step = progress.step
        books.record(scores)
        best, key = False, run.monitor or f"{next(iter(self._sets))}loss"
        if run.monitor or plateau or key in scores:
            value = monitored(key, scores, "Run.monitor")
            if best := improves(value, progress.best, run.mode):
                progress.best = value
            if plateau:
                self._crew.each(Worker.observe, value)
        books.emit(events.Validated(step=progress.step, epoch=progress.epoch, metrics=scores))
        return best
