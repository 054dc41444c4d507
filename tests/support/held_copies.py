"""Holds a save's deferred copy up until something waits for it, and checks what the checkpoints then hold."""

import time
from functools import partial

import torch

import raytrainer as rt
from raytrainer._checkpoint.format import Checkpoint
from raytrainer._core.state import fetch_whole
from raytrainer._core.storage import Location
from raytrainer._engine import deferred_copy
from raytrainer._engine.deferred_copy import DeferredCopy
from raytrainer._engine.engine import Engine
from support.plain import tensors
from support.tasks import Mlp, adamw, table

STEPS, SAVED_STEPS = 7, [2, 4, 6, 7]
ROWS = table(12 * STEPS)


class Resetting(Mlp):
    """At the start of a step it may halve the first moments, through references that it took earlier."""

    def __init__(self, through=None):
        super().__init__(adamw)
        self.through = through

    def configure_optimizers(self, total_steps):
        optimizer, kept = adamw(self.parameters()), []

        def halve():
            moments = [state["exp_avg"] for state in optimizer.state.values()] if not kept else []
            kept.extend(each.view(-1) if self.through == "views" else each for each in moments)
            for each in kept:
                each.data.mul_(0.5)

        self.halve = halve if self.through else lambda: None
        return optimizer

    def run_step(self, step):
        self.halve()
        step.minimize(self.compute_loss)


def hold_copies(setattr=setattr):
    """Returns a list that gets the number of tensors in each deferred copy."""
    counts, begin = [], DeferredCopy.__init__

    def begin_slowly(self, tensors, copy, *args):
        counts.append(len(tensors))
        begin(
            self, tensors, lambda: (time.sleep(0.03), copy()), *args
        )  # A write that doesn't wait comes first.

    setattr(DeferredCopy, "__init__", begin_slowly)
    setattr(Engine, "start_copy", lambda _: None)
    setattr(deferred_copy, "_MAX_SECONDS_BEFORE_START", None)
    return counts


def fit_and_check(fit, through=None, *, callbacks=(), **settings):
    """Each checkpoint must hold what a plain loop has after that step. Returns the result, and the saved steps."""
    saves = []
    result = fit(
        partial(Resetting, through),
        ROWS,
        callbacks=[
            lambda event: isinstance(event, rt.events.CheckpointSaved) and saves.append(event),
            *callbacks,
        ],
        **{"steps": STEPS, "checkpoint_every": 2, "keep_last": STEPS} | settings,
    )
    expected = dict(enumerate(_plain_states(Resetting(through)), 1))
    for event in saves:
        saved = fetch_whole(Checkpoint.open(Location.parse(event.path)).state(), list(expected[event.step]))
        torch.testing.assert_close(saved, expected[event.step], atol=1e-9, rtol=0, check_dtype=False)
    return result, [event.step for event in saves]


def _plain_states(task):
    optimizer = task.configure_optimizers(STEPS)
    for step in range(STEPS):
        task.halve()
        task.zero_grad()
        task.compute_loss(tensors(ROWS.slice(12 * step, 12))).backward()
        optimizer.step()
        state = {("model", name): value.clone() for name, value in task.state_dict().items()}
        for name, parameter in task.named_parameters():
            state |= {
                ("optimizer", "default", name, k): v.clone() for k, v in optimizer.state[parameter].items()
            }
        yield state
