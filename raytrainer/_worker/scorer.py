"""A worker that holds a trained task and only validates. It builds no optimizer."""

from collections.abc import Callable
from functools import cache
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
        self._load = cache(lambda: trained_task(make_task, trained, plan, device))

    def prepare(self) -> None:
        self._load()

    def join(self, at: Rendezvous, total_steps: int | None, head: View) -> dict[str, Any]:
        self._enter(at)
        self._replica = Replica(self._load(), self._plan, self._device, self._group, self._stopwatch)
        return {}
