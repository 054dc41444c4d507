"""Real actors that are too few to hold the model, and one that Ray ends for memory."""

import os
import signal

import pytest
import ray
import torch

import raytrainer as rt
from raytrainer._ray.workers.actor_pool import ActorPool
from support.blocks import Blocks
from support.memory import least_for, report_capacity
from support.plain import assert_same_run
from support.tasks import Mlp, table


@pytest.mark.parametrize("failure", ["estimated", "real"])
def test_a_survivor_that_cant_hold_the_model_waits_and_says_why(fit, tmp_path, monkeypatch, caplog, failure):
    driver, killed, alone = os.getpid(), tmp_path / "killed", tmp_path / "alone"
    limit = least_for(Blocks(), "sharded", 2, bitwise=True)

    class Limited(Blocks):
        def __init__(self):
            super().__init__()
            if os.getpid() != driver and failure == "estimated":
                report_capacity(limit)

        def compute_loss(self, batch):
            if os.getpid() != driver and 36 in batch["id"] and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if alone.exists():
                torch.empty(2**50)
            return super().compute_loss(batch)

    def note_size(event):
        if isinstance(event, rt.events.Resized):
            alone.touch() if event.workers_after == 1 else alone.unlink(missing_ok=True)

    def start_once_it_waits(pool, start=ActorPool._start_missing):
        if not killed.exists() or "2 needed" in caplog.text:
            start(pool)

    def start_with_two(pool, count, *args, wait=ActorPool.await_available):
        wait(pool, count if killed.exists() else 2, *args)

    monkeypatch.setattr(ActorPool, "_start_missing", start_once_it_waits)
    monkeypatch.setattr(ActorPool, "await_available", start_with_two)
    settings = {"steps": 5, "bitwise": True, "checkpoint_every": 3}
    result = fit(Limited, table(100), workers=(1, 2), callbacks=[note_size], **settings)
    why = (
        "With 1 worker, rank 0 needs at least" if failure == "estimated" else "A group of 1 ran out of memory"
    )
    assert any("1 of the 2 needed are ready" in each and why in each for each in caplog.messages)
    assert_same_run(result, fit(Limited, table(100), **settings), Limited, tolerance=0)


def test_a_worker_that_ray_ends_for_memory_is_named_with_the_advice(fit, tmp_path, monkeypatch):
    """Ray's memory monitor can't be set off safely, so its error takes the place of a dead actor's."""

    class Dying(Mlp):
        def compute_loss(self, batch):
            os.kill(os.getpid(), signal.SIGKILL)

    def get(ref, plain=ray.get, **options):
        try:
            return plain(ref, **options)
        except ray.exceptions.RayActorError:
            raise ray.exceptions.OutOfMemoryError("") from None

    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(
        rt.TaskError, match=r"Ray ended .* Rank 0 was in step 1.* \(--plan.micro-batch-size 1\)"
    ):
        fit(Dying, table(), workers=1)
