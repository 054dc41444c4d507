"""A real actor, with Ray's threads and signal handlers, collates ahead in a helper that ends with it."""

import dataclasses
import sys

import psutil
import pytest
import torch

from raytrainer._worker.collating import costs
from support.plain import assert_matches_plain, curve, plain_loop
from support.processes import is_running, wait_until
from support.tasks import Mlp, table


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a helper")
def test_an_actor_keeps_one_helper_and_matches_a_plain_loop(fit):
    @dataclasses.dataclass
    class Batch:  # It is sent by value, as a script's classes are.
        x: torch.Tensor
        y: torch.Tensor

    class Collating(Mlp):
        def __init__(self):
            super().__init__()
            self.pid = 0

        def collate(self, columns):
            return Batch(torch.tensor(columns["x"]), torch.tensor(columns["y"]))

        def compute_loss(self, batch):
            return {"loss": super().compute_loss(vars(batch)), "helper": self.pid}

        def run_step(self, step):
            self.pid = sum(child.pid for child in psutil.Process().children())
            super().run_step(step)

    def make_task():  # Only the actor calls it.
        costs._FIRST_TRY_AFTER_SECONDS = costs._MIN_SECONDS_A_STEP = costs._MIN_SHARE_OF_TIME = 0
        return Collating()

    result = fit(make_task, table(), workers=1, epochs=3)
    assert_matches_plain(result, Mlp, plain_loop(Mlp, table(), epochs=3))
    (pid,) = set(map(round, curve(result, "train/helper")[2:]))
    assert pid
    wait_until(
        lambda: not any(p.pid == pid and is_running(p) for p in psutil.process_iter()),
        "the helper to end",
        20,
    )
