"""Scores a trained task on a crew of workers that may come and go. No optimizer is built."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from raytrainer._checkpoint.trained import Trained
from raytrainer._data.feed import View
from raytrainer._driver.crew import Crew
from raytrainer._driver.worker import Worker
from raytrainer._engine.group import Rendezvous
from raytrainer._engine.replica import Replica, build_task
from raytrainer._engine.results import flatten
from raytrainer._engine.task import Task
from raytrainer._engine.weights import load_weights
from raytrainer._errors import ClusterError, WorkersLostError
from raytrainer._settings import Plan

log = logging.getLogger(__name__)


def trained_task(make_task: Callable[[], Task], trained: Trained, plan: Plan, device: torch.device) -> Task:
    task = build_task(make_task, plan, device)
    load_weights(task, trained.state())
    task.eval()
    return task


class Scorer(Worker):
    """A worker that only validates."""

    def __init__(
        self,
        make_task: Callable[[], Task],
        plan: Plan,
        device: torch.device,
        trained: Trained,
        address: str = "",
    ) -> None:
        super().__init__(make_task, plan, device, address=address)
        self._trained = trained

    def prepare(self) -> None:
        self._fresh_task = trained_task(self._make_task, self._trained, self._plan, self._device)

    def join(self, at: Rendezvous, total_steps: int | None, head: View) -> dict[str, Any]:
        self._enter(at)
        if self._fresh_task is None:
            self.prepare()
        assert self._fresh_task is not None
        self._replica = Replica(self._fresh_task, self._plan, self._device, self._group, self._stopwatch)
        return {}


def score(crew: Crew, view: View, max_restarts: int) -> dict[str, float]:
    """A lost worker costs the pass so far."""
    failures = 0
    while True:
        try:
            crew.await_workers(crew.least, lambda: None)
            crew.form(None, view)
            scores = crew.each(Worker.validate, "", view)[0]
            return {k: v for key, score in scores.items() for k, v in flatten(key, score).items()}
        except WorkersLostError as loss:
            if (failures := failures + 1) > max_restarts:
                raise ClusterError(
                    f"Giving up the evaluation: {loss}. That makes {failures} in a row, and Cluster.max_restarts "
                    f"is {max_restarts}.{crew.post_mortem()}\nIf the same rows fail each time, look at those. "
                    "Otherwise look at the nodes' memory and logs."
                ) from None
            log.warning("Lost the group, so the evaluation starts again: %s.", loss)
