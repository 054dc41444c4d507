"""One GPU: placement, batches, precision, checkpoints and deterministic kernels."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import raytrainer as rt
from raytrainer._core.numerics import Determinism
from raytrainer._engine.batches import move, prefetched
from raytrainer._worker.collating import collator, costs, helper
from support.gpu import DEVICE, counting_waits
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.tasks import Mlp, Noisy, SplitMlp, adamw, sgd, table


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_auto_takes_the_gpu_matches_a_plain_loop_and_loads_on_the_cpu(fit, optimizer):
    devices = set()

    class Noting(Mlp):
        def compute_loss(self, batch):
            devices.add(batch["x"].device.type)
            return super().compute_loss(batch)

    task = partial(Noting, optimizer)
    result = fit(task, table(), device="auto", clip_grad_norm=0.5)
    assert devices == {DEVICE.type}
    assert_matches_plain(result, task, plain_loop(task, table(), clip=0.5))
    assert rt.load(task, result.checkpoint).net[0].weight.is_cpu


def test_a_resume_draws_the_uninterrupted_runs_dropout_and_leaves_the_callers_generator(on_gpu):
    generators, run = torch.get_device_module(DEVICE), partial(on_gpu, Noisy, table(), table(20))
    before = generators.get_rng_state()
    interrupted(run, 3, name="run")
    assert generators.get_rng_state().equal(before)
    torch.rand(3, device=DEVICE)
    assert_same_run(run(name="run"), run(), Noisy)


@pytest.mark.parametrize("reads_the_device", [False, True])
def test_collate_runs_ahead_unless_it_reads_the_device(on_gpu, monkeypatch, caplog, reads_the_device):
    class Scaled(Noisy):
        def collate(self, columns):
            if reads_the_device:
                columns["x"] *= self.net[1].running_var.mean().item()
            return super().collate(columns)

    for name in ("_FIRST_TRY_AFTER_SECONDS", "_MIN_SECONDS_A_STEP", "_MIN_SHARE_OF_TIME"):
        monkeypatch.setattr(costs, name, 0)
    taken, batches = [], helper.Helper.batches
    monkeypatch.setattr(helper.Helper, "batches", lambda *args: taken.append(batches(*args)) or taken[-1])
    ahead = on_gpu(Scaled, table())
    assert len(taken) == (0 if reads_the_device else 6)
    assert "helper process" not in caplog.text
    monkeypatch.setattr(collator, "CAN_FORK", False)
    assert_same_run(ahead, on_gpu(Scaled, table()), Noisy)


def test_a_task_may_keep_a_part_on_the_cpu(on_gpu):
    assert_matches_plain(on_gpu(SplitMlp, table()), Mlp, plain_loop(Mlp, table()))


def test_a_gpu_checkpoint_is_scored_alike_on_both_devices_and_resumes_on_the_cpu(fit):
    run = partial(fit, partial(Noisy, dropout=0.0), table(), table(20))
    stopped = interrupted(run, 3, device="cuda", name="run")
    scores = [
        rt.evaluate(
            Noisy, table(20), checkpoint=stopped.checkpoint, cluster=rt.Cluster(workers=0, device=device)
        )
        for device in ("cuda", "cpu")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)
    assert_same_run(run(device="cpu", name="run"), run(device="cpu"), Noisy, tolerance=1e-6)


def test_a_batch_moves_without_waiting_for_the_device_and_keeps_its_format():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    batch = {"images": [images], "repeated": torch.arange(2).expand(3, 2), "text": "kept"}
    with counting_waits(waits := []):
        moved = move(batch, DEVICE)
    assert (waits, moved["text"], moved["images"][0].device.type) == ([0], "kept", DEVICE.type)
    assert (moved["images"][0].stride(), moved["images"][0].tolist()) == (images.stride(), images.tolist())
    assert moved["repeated"].tolist() == [[0, 1]] * 3


def test_prefetched_batches_arrive_whole_while_the_device_is_busy():
    busy, sums = torch.ones(2 * [4096 if DEVICE.type == "cuda" else 4], device=DEVICE), []
    for batch in prefetched((torch.full((1 << 20,), n) for n in range(20)), DEVICE):
        sums.append((busy @ busy)[0, 0] * 0 + batch.sum())
    assert torch.stack(sums).tolist() == [n << 20 for n in range(20)]


def test_minimize_waits_for_the_device_once(on_gpu):
    waits = []

    class Counted(Mlp):
        def run_step(self, step):
            with counting_waits(waits):
                step.minimize(self.compute_loss)

    # There is one epoch, since the waits of a save's background copy would be counted too.
    on_gpu(partial(Counted, adamw), table(120), epochs=1, clip_grad_norm=0.1)
    # Steps 1, 2, 4 and 8 also checksum the weights, before and after the forward passes.
    assert waits[1:] == [3, 1, 3, 1, 1, 1, 3, 1, 1]


def test_peak_memory_is_the_gpus_and_a_profile_names_the_layers(on_gpu, capsys):
    result = on_gpu(Mlp, table(), profile=True)
    assert 0 < curve(result, "perf/peak_memory_mb")[-1] <= torch.accelerator.max_memory_allocated() / 1e6
    assert "net.0 (Linear)" in capsys.readouterr().out


def test_bitwise_chooses_deterministic_kernels_whatever_the_task_asks_and_only_for_the_run(
    on_gpu, monkeypatch, caplog
):
    seen, before = set(), Determinism.current()

    class Tuned(Mlp):
        def __init__(self):
            super().__init__()
            torch.backends.cudnn.benchmark = True

        def compute_loss(self, batch):
            seen.add((Determinism.current(), os.environ["CUBLAS_WORKSPACE_CONFIG"]))
            return super().compute_loss(batch)

    torch.ones(1, device=DEVICE)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    on_gpu(Tuned, table(), bitwise=True)
    strict = Determinism(algorithms=True, warn_only=False, cudnn_benchmark=False, cudnn_deterministic=True)
    assert (seen, Determinism.current()) == ({(strict, ":4096:8")}, before)
    assert caplog.text.count("used its GPU before the bitwise run could set CUBLAS_WORKSPACE_CONFIG") == 1


def test_bitwise_refuses_an_operation_that_has_no_deterministic_kernel(on_gpu):
    class Pooling(Mlp):
        def compute_loss(self, batch):
            return F.adaptive_avg_pool2d(self.net(batch["x"])[None], 2).sum()

    with pytest.raises(rt.TaskError, match=r"(?s)in step 1.*adaptive_avg_pool2d.*leave bitwise off"):
        on_gpu(Pooling, table(), bitwise=True)
    assert on_gpu(Pooling, table()).reason == "completed"
