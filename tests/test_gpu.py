"""The CUDA paths. They need neither Ray nor MLflow."""

import warnings
from functools import partial

import pytest
import torch

import raytrainer as rt
from raytrainer._engine import backends
from raytrainer._engine.batches import move, prefetched
from raytrainer._engine.group import Group
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.tasks import Mlp, Noisy, adamw, sgd, table

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_auto_takes_the_gpu_matches_a_plain_loop_and_loads_on_the_cpu(fit, optimizer):
    class OnGpu(Mlp):
        def compute_loss(self, batch):
            assert batch["x"].is_cuda
            return super().compute_loss(batch)

    task = partial(OnGpu, optimizer)
    result = fit(task, table(), device="auto", clip_grad_norm=0.5)
    assert_matches_plain(result, task, plain_loop(task, table(), clip=0.5, device="cuda"))
    assert rt.load(task, result.checkpoint).net[0].weight.is_cpu


def test_a_resume_on_the_gpu_matches_the_uninterrupted_run(fit):
    run = partial(fit, Noisy, table(), table(20), device="cuda")
    interrupted(run, 3, name="run")
    assert_same_run(run(name="run"), run(), Noisy)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_the_float32_run(fit, precision):
    torch.set_default_dtype(torch.float32)
    run = partial(fit, Mlp, table(48), device="cuda")
    assert curve(run(precision=precision), "train/loss") == pytest.approx(
        curve(run(), "train/loss"), abs=0.05
    )


def test_a_task_may_keep_a_part_on_the_cpu(fit):
    class Split(Mlp):
        def place(self, device):
            self.net[2].to(device)

        def compute_loss(self, batch):
            hidden = self.net[:2](batch["x"].cpu()).to(batch["x"].device)
            return torch.nn.functional.cross_entropy(self.net[2](hidden), batch["y"])

    assert_matches_plain(fit(Split, table(), device="cuda"), Mlp, plain_loop(Mlp, table()))


def test_a_gpu_checkpoint_is_scored_alike_on_both_devices_and_resumes_on_the_cpu(fit):
    run = partial(fit, partial(Noisy, dropout=0.0), table(), table(20))
    stopped = interrupted(run, 3, device="cuda", name="run")
    scores = [
        rt.evaluate(
            Noisy, table(20), checkpoint=stopped.checkpoint, cluster=rt.Cluster(workers=0, device=device)
        )
        for device in ("cuda", "cpu")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)
    assert_same_run(run(device="cpu", name="run"), run(device="cpu"), Noisy, tolerance=1e-6)


def test_a_batch_moves_without_waiting_for_the_device():
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = move({"x": [torch.arange(4)], "text": "kept"}, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (moved["x"][0].is_cuda, moved["x"][0].tolist(), moved["text"]) == (True, [0, 1, 2, 3], "kept")


def test_prefetched_batches_arrive_whole_while_the_device_is_busy():
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in prefetched((torch.full((1 << 20,), n) for n in range(20)), torch.device("cuda")):
        sums.append((busy @ busy)[0, 0] * 0 + batch.sum())
    assert torch.stack(sums).tolist() == [n << 20 for n in range(20)]


def test_minimize_waits_for_the_device_once(fit):
    waits = []

    class Counted(Mlp):
        def run_step(self, step):
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                step.minimize(self.compute_loss)
                torch.cuda.set_sync_debug_mode("default")
            waits.append(sum("called a synchronizing" in str(each.message) for each in caught))

    fit(partial(Counted, adamw), table(), device="cuda", clip_grad_norm=0.1)
    assert set(waits[1:]) == {1}


def test_nccl_reduces_broadcasts_and_can_be_left_and_formed_again():
    store = backends.serve_store("127.0.0.1")
    for generation in range(2):
        nccl = backends.connect_nccl(backends.connect_store("127.0.0.1", store.port, str(generation)), 0, 1)
        group, values = Group(nccl=nccl), torch.arange(4.0, device="cuda")
        group.wait([group.reduce(values, 0), group.broadcast(values, 0)])
        assert values.tolist() == [0, 1, 2, 3]
        group.close()
