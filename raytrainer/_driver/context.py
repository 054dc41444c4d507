"""The parts of one call to `fit` that exist before any worker does."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from raytrainer._checkpoint.resume import facts_of_settings, has_grown
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.early_stopping import forget_bests
from raytrainer._core.result import Recovery, Result
from raytrainer._core.settings import Cluster, Plan, Run
from raytrainer._core.state import Changes
from raytrainer._driver.callbacks import Callbacks
from raytrainer._driver.checkpointer import Checkpointer
from raytrainer._driver.monitor import Monitor
from raytrainer._driver.reporter import Outcome, Reporter
from raytrainer._driver.resume_source import Fetch, ResumeSource, Start
from raytrainer._driver.signals import Signals
from raytrainer._driver.trainer_state import TrainerState
from raytrainer._engine.metrics.results import Scores, Table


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
        monitor: Monitor,
    ) -> None:
        self.plan, self.cluster, self.run, self.store, self.reporters = plan, cluster, run, store, reporters
        self.name, self.monitor = store.folder.name, monitor
        self.books = TrainerState(callbacks, reporters)
        self.saver = Checkpointer(store, self.books, reporters, run.keep_last)
        self.origin = ResumeSource(store, run, fetch)
        self.signals = Signals()
        self.facts = facts_of_settings(plan, run)
        self.identity = ""
        self.recoveries: tuple[Recovery, ...] = ()
        callbacks.on_exit = self.signals.receive
        self._step_zero = self.books.mark()

    @property
    def resumes(self) -> bool:
        return self.books.progress.step > 0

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
        if start and start.own and self._monitor_in(start) != self.monitor:
            best, self.books.progress.best = self.monitor.best_of(self.saver.kept.names, self.books.history)
            # Without a value for any of them, the metric may be misspelt. The old best must outlive that.
            self.saver.kept = replace(self.saver.kept, best=best or self.saver.kept.best)
        if self.saver.kept.best is None:
            self.books.progress.best = None
        if start and start.own and not self.identity:
            self.recoveries = tuple(Recovery(**each) for each in start.checkpoint.manifest["recoveries"])

    def changes_since(self, start: Start) -> Changes:
        """Go back to `start`, and say how this attempt differs from it. Raises for what the user hasn't accepted."""
        names = self.origin.check(start, self.facts)
        self.return_to(start)
        progress, history = self.books.progress, self.books.history
        new_sets = tuple(f"{name.removeprefix('data.')}/" for name in names if name.startswith("data.valid"))
        forget_bests(self.books.callbacks.by_name.values(), new_sets)
        if new_data := self.monitor.key.startswith(new_sets):
            progress.best = None
        if has_grown(start.checkpoint.manifest["facts"], self.facts):
            progress.concluded, progress.stop_reason = False, None
        monitored = (
            self.monitor.scheduled_values(history, self.run.validate_every, progress.epochs) if names else []
        )
        return Changes(names, monitored, new_data or "plan.validation" in names)

    def record(self) -> dict[str, Any]:
        """What a manifest says of the run as a whole."""
        return {
            "name": self.name,
            "identity": self.identity,
            "recoveries": [asdict(recovery) for recovery in self.recoveries],
            "facts": self.facts,
            "monitor": asdict(self.monitor),
        }

    def log_scores(self, prefix: str, scores: Scores) -> dict[str, float]:
        """Write the large ones as tables. Returns the others, which are for the history."""
        for name, score in scores.items():
            if isinstance(score, Table):
                folder = _folder_name(prefix + name)
                file = self.store.folder / "tables" / folder / f"step-{self.books.progress.step:08d}.csv"
                file.write(score.to_csv())
                for reporter in self.reporters:
                    reporter.attached(file, f"tables/{folder}")
        return {prefix + name: score for name, score in scores.items() if not isinstance(score, Table)}

    def end(self, outcome: Outcome, reason: str) -> Result:
        self.signals.patient = True
        result = self._result(reason)
        for reporter in self.reporters:
            reporter.ended(outcome, result)
        return replace(result, run_id=next((each.run_id for each in self.reporters if each.run_id), None))

    def _monitor_in(self, start: Start) -> Monitor | None:
        """None for a checkpoint that predates the record of it."""
        recorded = start.checkpoint.manifest.get("monitor")
        return recorded and Monitor(**recorded)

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


def _folder_name(key: str) -> str:
    """A key may hold any text. One that had to be changed gets a suffix, which keeps it apart from others."""
    name = re.sub(r"[^\w/-]", "_", key, flags=re.ASCII)[:200]
    suffix = "" if name == key else f"-{hashlib.blake2b(key.encode(), digest_size=3).hexdigest()}"
    return name.replace("/", ".") + suffix
