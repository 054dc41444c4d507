"""The parts of one call to `fit` that exist before any worker does."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from raytrainer._checkpoint.store import RunStore
from raytrainer._driver.books import Books
from raytrainer._driver.callbacks import Callbacks
from raytrainer._driver.facts import facts_of_settings
from raytrainer._driver.origin import Fetch, Origin, Start
from raytrainer._driver.reporter import Outcome, Reporter
from raytrainer._driver.result import Recovery, Result
from raytrainer._driver.saver import Saver
from raytrainer._driver.signals import Signals
from raytrainer._settings import Cluster, Plan, Run


class Session:
    def __init__(
        self,
        plan: Plan,
        cluster: Cluster,
        run: Run,
        store: RunStore,
        callbacks: Callbacks,
        reporters: Sequence[Reporter],
        fetch: Fetch,
    ) -> None:
        self.plan, self.cluster, self.run, self.store, self.reporters = plan, cluster, run, store, reporters
        self.name = store.folder.name
        self.books = Books(callbacks, reporters)
        self.saver = Saver(store, self.books, reporters, run.keep_last)
        self.origin = Origin(store, run, fetch)
        self.signals = Signals()
        self.facts = facts_of_settings(plan, run)
        self.identity = ""
        self.recoveries: tuple[Recovery, ...] = ()
        self._step_zero = self.books.mark()

    def check_early(self) -> None:
        """Refuse what can be refused before a cluster is started."""
        start = self.origin.start()
        if start:
            self.origin.check(start, self.facts, only=("plan.", "params."))
        else:
            self.origin.initial_weights()
        self.return_to(start)

    def return_to(self, start: Start | None) -> None:
        self.books.return_to(start.bookmark if start else self._step_zero)
        self.saver.adopt(start.checkpoint if start and start.own else None)
        if self.saver.kept.best is None:
            self.books.progress.best = None
        if start and start.own and not self.identity:
            self.recoveries = tuple(Recovery(**each) for each in start.checkpoint.manifest["recoveries"])

    def record(self) -> dict[str, Any]:
        """What a manifest says of the run as a whole."""
        recoveries = [asdict(recovery) for recovery in self.recoveries]
        return {"name": self.name, "identity": self.identity, "recoveries": recoveries, "facts": self.facts}

    def end(self, outcome: Outcome, reason: str) -> Result:
        self.signals.patient = True
        result = self._result(reason)
        for reporter in self.reporters:
            reporter.ended(outcome, result)
        return replace(result, run_id=next((each.run_id for each in self.reporters if each.run_id), None))

    def _result(self, reason: str) -> Result:
        progress, history, kept = self.books.progress, self.books.history, self.saver.kept
        return Result(
            reason=reason,
            steps=progress.step,
            epochs=progress.epochs,
            metrics=history.last_values(),
            history=history.table().drop_columns("time_ms"),
            checkpoint=kept.latest and str(self.store.locate(kept.latest)),
            best_checkpoint=kept.best and str(self.store.locate(kept.best)),
            run_id=None,
            recoveries=self.recoveries,
        )
