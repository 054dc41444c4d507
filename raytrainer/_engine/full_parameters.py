"""Serves `step.full_parameters()`. With master weights, the weights inside that block are the float32 ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raytrainer._engine.introspection import version_of
from raytrainer._engine.strategies.base import Strategy
from raytrainer._engine.task import Task, overrides


class FullParameters:
    """A call of `step.minimize` inside the block still computes with the bfloat16 weights."""

    def __init__(self, task: Task, strategy: Strategy) -> None:
        self.warnings: list[str] = []
        self._strategy, self._masters = strategy, strategy.masters
        self._has_run_step = overrides(type(task), "run_step")
        self._watched = {
            name: parameter
            for name, parameter in self._masters.parameters.items()
            if self._has_run_step and name not in strategy.sharded_names
        }
        self._versions: dict[str, int] = {}
        self._in_run_step = False
        self._wholes: dict[str, torch.Tensor] | None = None
        """The float32 weights, while the block is open. Views of them stay current through `step.minimize`."""

    @contextmanager
    def block(self) -> Iterator[None]:
        with self._strategy.full_parameters():
            if self._wholes is not None or not self._in_run_step:  # It is nested, or in a loss function.
                yield
                return
            self.leave_run_step()
            self._wholes = {}
            try:
                self.enter_run_step()
                yield
            finally:
                if self._in_run_step:
                    self.leave_run_step()
                self._wholes = None
                self.enter_run_step()

    def begin_step(self) -> None:
        if self._has_run_step:  # A save does this too, and the result must not depend on whether one came.
            self._masters.keep_writes()

    def enter_run_step(self) -> None:
        """Call this where the task's own `run_step` code starts or goes on."""
        if self._wholes is None:
            self._versions = {name: version_of(each) for name, each in self._watched.items()}
        else:
            self._masters.widen(self._wholes)
        self._in_run_step = True

    def leave_run_step(self) -> None:
        self._in_run_step = False
        if self._wholes is not None:
            self._masters.narrow()
            return
        for name, parameter in self._watched.items():
            if version_of(parameter) != self._versions[name] or parameter.dtype != torch.bfloat16:
                parameter.data = parameter.detach().bfloat16()  # An assignment may have promoted it.
                self.warnings = self.warnings or [
                    f"run_step writes to {name} in bfloat16, which rounds small changes away. Write inside "
                    "`with step.full_parameters():`, where the weights are float32."
                ]
