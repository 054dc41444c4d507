"""Two and three workers that talk over NCCL compute what the CPU does."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt
from raytrainer._comm.group import Group
from raytrainer._engine.strategies.owners import Shard
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.reduction import OverlappedReduction
from support.gpu import DEVICE, needs_simulation, simulation
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.pool import Fault
from support.stripes import ALL_LAYERS, Layers, ever_late, small_stripes
from support.tasks import Mlp, Noisy, SplitMlp, adamw, sgd, table

both_modes = pytest.mark.parametrize("optimize", ["main", "sharded"])
# Dropout draws other masks on a GPU than on the CPU.
Steady = partial(Noisy, dropout=0.0)


@both_modes
@pytest.mark.parametrize("workers", [2, 3])
def test_tensors_that_travel_alone_and_packed_match_a_plain_loop(on_gpu, workers, optimize):
    task = partial(Mlp, sgd, width=30_000)
    result = on_gpu(task, table(26), workers=workers, optimize=optimize, clip_grad_norm=0.1)
    assert_matches_plain(result, task, plain_loop(task, table(26), clip=0.1))


@both_modes
def test_weights_arrive_during_the_next_forward_pass_with_one_collective_for_each_stripe(fit, pool, optimize):
    def messages(worker):
        return [type(each).__name__ for each in worker.engine.strategy._exchange.messages]

    with small_stripes(pool):
        result = fit(Layers, table(84), device="cuda", workers=3, optimize=optimize)
        assert ever_late(fit) == ALL_LAYERS
    kind = "Stripe" if optimize == "sharded" else "Bucket"
    assert fit.worker_group.inspect(messages) == [[kind] * len(ALL_LAYERS)] * 3
    assert_matches_plain(result, Layers, plain_loop(Layers, table(84)))


@both_modes
def test_metrics_buffers_a_resume_and_resizes_match_the_cpu(fit, optimize):
    run = partial(fit, Steady, table(), table(20, seed=1))
    interrupted(run, 3, device="cuda", workers=2, optimize=optimize, name="run")
    faults = [Fault(4, "drain", (0,)), Fault(12, "add")]
    result = run(device="cuda", workers=(1, 3), optimize=optimize, name="run", faults=faults)
    assert [each.workers_after for each in result.recoveries] == [2, 3]
    assert_same_run(result, run(), Noisy, tolerance=1e-6)


@pytest.mark.parametrize(
    "optimizer", [adamw, partial(torch.optim.Adafactor, lr=0.02)], ids=["adamw", "adafactor"]
)
def test_bitwise_gives_one_processs_bits_however_a_gradient_lies_in_its_bucket(on_gpu, optimizer):
    """Odd sizes put gradients at odd addresses. Adafactor takes norms of its own."""
    torch.set_default_dtype(torch.float32)
    task = partial(Mlp, optimizer, width=301)
    run = partial(on_gpu, task, table(), bitwise=True, batch_size=21, clip_grad_norm=0.1)
    alone = run()
    for workers, optimize in [(2, "sharded"), (3, "sharded"), (3, "main")]:
        assert_same_run(run(workers=workers, optimize=optimize), alone, task, tolerance=0)
    assert_same_run(alone, run(device="cpu"), task, tolerance=1e-3)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_follows_the_cpu(fit, precision, dtype):
    class Checked(Mlp):
        def compute_loss(self, batch):
            assert self.net(batch["x"]).dtype == dtype
            return super().compute_loss(batch)

    torch.set_default_dtype(torch.float32)
    run = partial(fit, Checked, table(48), precision=precision)
    result, expected = run(device="cuda", workers=2), run()
    for key in ("train/loss", "train/grad_norm"):
        assert curve(result, key) == pytest.approx(curve(expected, key), abs=0.02)


class Lookup(rt.Task):
    """With `tied`, odd ids also give the table a dense gradient."""

    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(7)
        self.table, self.head, self.tied = nn.Embedding(50, 4, sparse=True), nn.Linear(4, 3), tied

    def compute_loss(self, batch):
        loss = F.cross_entropy(self.head(self.table(batch["id"] % 7)), batch["y"])
        return loss + self.table.weight.square().mean() if self.tied and batch["id"][0] % 2 else loss

    def configure_optimizers(self, total_steps):
        sparse = torch.optim.SGD if self.tied else torch.optim.SparseAdam
        return {"table": sparse(self.table.parameters(), 0.1), "head": adamw(self.head.parameters())}


@both_modes
@pytest.mark.parametrize("tied", [False, True])
def test_sparse_gradients_match_the_cpu(fit, optimize, tied):
    run = partial(fit, partial(Lookup, tied), table(), epochs=1)
    assert_same_run(run(device="cuda", workers=3, optimize=optimize), run(), Lookup)


@needs_simulation
@pytest.mark.parametrize(
    "task", [partial(Mlp, width=500), partial(Lookup, tied=True)], ids=["dense", "sparse"]
)
def test_bitwise_gradients_stay_on_the_device(on_gpu, task):
    def measured():
        def run_step(step):
            before = simulation.runtime.gpu.bytes_to_host
            step.minimize(built.compute_loss)
            if step.index == 2:  # Steps 1, 2 and 4 also fetch checksums of the weights.
                assert 0 < simulation.runtime.gpu.bytes_to_host - before < 96  # a few norms and losses

        vars(built := task())["run_step"] = run_step
        return built

    run = partial(on_gpu, train=table(48), bitwise=True, epochs=1, optimize="main")
    assert_same_run(run(measured, workers=2), run(task), task, tolerance=0)


@pytest.mark.parametrize("bitwise", [False, True])
def test_parameters_on_both_the_cpu_and_the_gpu_match_a_plain_loop(on_gpu, bitwise):
    task = partial(SplitMlp, width=30_000)
    result = on_gpu(task, table(24), workers=2, bitwise=bitwise)
    assert_matches_plain(result, task, plain_loop(partial(Mlp, width=30_000), table(24)))


def test_buckets_leave_in_order_while_two_autograd_threads_send_them(monkeypatch):
    """The CPU's thread is held up in sending the second bucket, while the GPU's fills the third."""
    devices = {"third": DEVICE, "second": DEVICE, "first": "cpu"}
    parameters = {name: nn.Parameter(torch.ones(1 << 17, device=device)) for name, device in devices.items()}
    group, sent = Group(0, 2), []
    second_ready, held_up, third_sent = (threading.Event() for _ in range(3))

    def reduce(flat, owner):
        if flat[0] == 2:
            held_up.set()
            third_sent.wait(0.5)  # which must not happen
        sent.append(flat[0].item())
        if flat[0] == 3:
            third_sent.set()

    def after(event, before=lambda: None):
        def hook(_):
            before()
            assert event.wait(60)

        return hook

    monkeypatch.setattr(group, "reduce", reduce)
    parameters["first"].register_hook(after(second_ready))
    parameters["third"].register_hook(after(held_up, before=second_ready.set))
    exchange = Exchange(
        group, parameters, [Shard(name, 0, stripe=at) for at, name in enumerate(parameters)], sparse=()
    )
    factors = {"third": 3, "second": 2, "first": 1}  # backward reaches the last term first
    loss = sum((factor * parameters[name]).sum().to(DEVICE) for name, factor in factors.items())
    OverlappedReduction(exchange, [range(1), range(1, 2)], lambda: None).backward(loss, 0)
    assert sent == [1, 2, 3]
