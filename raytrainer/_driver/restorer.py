"""Brings the driver and the workers to the newest state in storage, and claims the run the first time."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from raytrainer._checkpoint.resume import SETTINGS, SETTINGS_AND_DATA, Changes
from raytrainer._core.early_stopping import forget_bests
from raytrainer._core.errors import DamagedError
from raytrainer._driver.context import RunContext
from raytrainer._driver.resume_source import Fetch, ResumeSource, Start, naming_the_remedy
from raytrainer._driver.worker_group import WorkerGroup
from raytrainer._worker.worker import Worker

log = logging.getLogger(__name__)

_TAKEOVER_SECONDS = 20.0


class Restorer:
    def __init__(self, context: RunContext, fetch: Fetch) -> None:
        self._context, self._source = context, ResumeSource(context.store, context.run, fetch)
        self._step_zero = context.state.save()

    def check_settings(self) -> None:
        """Restore the driver's state, and refuse what can be refused before a cluster is started."""
        context = self._context
        if start := self._source.start():
            context.resume_policy.check(start.checkpoint, context.record.fingerprint, SETTINGS)
        else:
            self._source.initial_weights()
        self._restore_driver(start)

    def taking_over(self, idle: Callable[[], None]) -> Callable[[], None]:
        """Wrap `idle` for the first wait for workers. An older driver may hold them, so a long wait claims the run."""
        context, due = self._context, time.monotonic() + _TAKEOVER_SECONDS
        if start := self._source.start():
            context.resume_policy.check(start.checkpoint, context.record.fingerprint, SETTINGS_AND_DATA)

        def idle_then_claim() -> None:
            nonlocal due
            idle()
            if time.monotonic() > due:
                due = math.inf
                if context.store.attempts.registered():
                    context.store.attempts.claim()

        return idle_then_claim

    def restore(self, workers: WorkerGroup) -> bool:
        """Returns False if the group must be formed again, to try another checkpoint."""
        store, record = self._context.store, self._context.record
        listed, start = store.committed_names(), self._source.start()
        try:
            if start is None:
                self._start_from_step_0(workers)
            else:
                workers.each(Worker.load_checkpoint, start.checkpoint, self._go_back_to(start))
        except DamagedError as damage:
            if start is None or not start.own:
                with naming_the_remedy():
                    raise
            store.pass_over(start.checkpoint.folder.name, damage)
            return False
        if not record.identity:
            # The claim comes last, so that a command that is refused doesn't stop a driver that is running.
            token = store.attempts.claim()
            if store.committed_names() != listed:  # That driver has saved again meanwhile.
                return False
            if start and (start.own or start.checkpoint.manifest["name"] == record.name):
                record.inherit_identity(start.checkpoint.manifest)
            else:
                record.create_identity(token)
            store.remove_leftovers()
        return True

    def _start_from_step_0(self, workers: WorkerGroup) -> None:
        strict = self._context.resume_policy.needs_all_initial_weights
        warnings = workers.each(Worker.start_from_step_0, self._source.initial_weights(), strict)[0]
        for warning in () if self._context.record.identity else warnings:
            log.warning("%s", warning)
        self._restore_driver(None)

    def _go_back_to(self, start: Start) -> Changes:
        """Restore the driver's state, adjust it to the accepted changes, and return those for the workers."""
        context, state = self._context, self._context.state
        changes = context.resume_policy.check(start.checkpoint, context.record.fingerprint)
        self._restore_driver(start)
        forget_bests(state.callbacks.by_name.values(), changes.validation_sets)
        if new_data := context.monitor.key.startswith(changes.validation_sets):
            state.progress.best = None
        if changes.is_longer:
            state.progress.concluded, state.progress.stop_reason = False, None
        if not changes.names:
            return changes
        values = context.monitor.scheduled_values(
            state.history, context.run.validate_every, state.progress.epochs
        )
        return replace(changes, monitored=values, monitored_metric=new_data or changes.monitored_metric)

    def _restore_driver(self, start: Start | None) -> None:
        context, state, checkpointer = self._context, self._context.state, self._context.checkpointer
        own = start.checkpoint if start and start.own else None
        state.restore(start.trainer_state if start else self._step_zero)
        checkpointer.adopt(own)
        # Older checkpoints don't record their monitor.
        if own and own.manifest.get("monitor") != asdict(context.monitor):
            best, state.progress.best = context.monitor.best_of(checkpointer.kept.names, state.history)
            # If no checkpoint has a value for the metric, it may be misspelt. The old best is then kept.
            checkpointer.kept = replace(checkpointer.kept, best=best or checkpointer.kept.best)
        if checkpointer.kept.best is None:
            state.progress.best = None
        if own and not context.record.identity:
            context.record.inherit_recoveries(own.manifest)
