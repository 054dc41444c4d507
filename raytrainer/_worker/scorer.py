"""A worker that holds a trained task and only validates. It builds no optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from raytrainer._checkpoint.trained import TrainedModel
from raytrainer._comm.group import Rendezvous
from raytrainer._core.settings import Plan
from raytrainer._data.feed import View
from raytrainer._engine.replica import Replica, build_task
from raytrainer._engine.task import Task
from raytrainer._engine.weights import load_weights
from raytrainer._worker.worker import Worker


def trained_task(
    make_task: Callable[[], Task], trained: TrainedModel, plan: Plan, device: torch.device
) -> Task:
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
        trained: TrainedModel,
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
