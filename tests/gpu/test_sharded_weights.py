"""Fully sharded weights over NCCL, where every worker must take part in every collective."""

from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.blocks import WIDTH, Blocks, Routed, muon_and_adamw
from support.gpu import DEVICE
from support.plain import assert_matches_plain, assert_same_run, plain_loop
from support.pool import Fault
from support.tasks import sgd, table
from support.workers import die

DATA = table(26)  # The last step leaves all workers but one idle.


@pytest.fixture
def sharded(on_gpu):
    return partial(on_gpu, optimize="fully_sharded")


class Split(Blocks):
    """Its last block stays on the CPU, and one weight is channels-last."""

    def __init__(self):
        super().__init__(sgd, depth=2)
        self.convolution = nn.Conv2d(WIDTH, WIDTH, 2, padding=1)

    def place(self, device):
        self.to(device, memory_format=torch.channels_last)
        self.blocks[1].cpu()

    def run_blocks(self, hidden, batch):
        hidden = self.convolution(self.blocks[0](hidden)[:, :, None, None]).mean((2, 3))
        return self.blocks[1](hidden.cpu()).to(hidden.device)


@pytest.mark.parametrize(
    ("task", "workers"),
    [
        (partial(Routed, sgd), 3),
        (partial(Routed, torch.optim.Adafactor), 2),
        (partial(Blocks, torch.optim.Adagrad), 2),
        (Split, 2),
    ],
    ids=["routes", "sole owners", "state made up front", "two devices"],
)
def test_it_matches_a_plain_loop(sharded, task, workers):
    result = sharded(task, DATA, workers=workers, clip_grad_norm=0.5, epochs=1)
    assert_matches_plain(result, task, plain_loop(task, DATA, clip=0.5, epochs=1), tolerance=1e-7)


@pytest.mark.parametrize(
    ("task", "precision"), [(partial(Routed, muon_and_adamw), None), (Routed, "bf16")], ids=["muon", "bf16"]
)
def test_a_kill_and_growth_end_in_the_bits_of_one_process(on_gpu, sharded, task, precision):
    torch.set_default_dtype(torch.float32)
    settings = {"train": DATA, "valid": table(8, seed=1), "bitwise": True, "precision": precision}
    result = sharded(task, workers=(2, 3), faults=[Fault(5, "kill", (1,)), Fault(12, "add")], **settings)
    assert [each.workers_after for each in result.recoveries] == [2, 3]
    assert_same_run(result, on_gpu(task, **settings), task, tolerance=0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_survivors_come_free_of_a_peer_that_dies_between_two_blocks(on_gpu, sharded, tmp_path, phase):
    def die_once(*_):
        with suppress(FileExistsError):
            (tmp_path / "died").touch(exist_ok=False)
            die()

    class Fatal(Blocks):
        def run_blocks(self, hidden, batch):
            hidden = self.blocks[1](self.blocks[0](hidden))
            if 15 in batch["id"].tolist():
                die_once() if phase == "forward" else hidden.register_hook(die_once)
            return self.blocks[2](hidden)

    result = sharded(Fatal, DATA, workers=(2, 3), epochs=1, bitwise=True)
    assert len(result.recoveries) == 1
    assert_same_run(result, on_gpu(Blocks, DATA, epochs=1, bitwise=True), Blocks, tolerance=0)


def test_a_kept_view_and_full_parameters_match_the_cpu(fit, sharded):
    class Clamped(Blocks):
        def run_step(self, step):
            step.minimize(self.compute_loss)
            with step.full_parameters():
                weight = self.blocks[0].linear.weight.detach()
                step.minimize(self.compute_loss)
                weight.clamp_(-0.05, 0.05)

    task = partial(Clamped, sgd, depth=1)
    assert_same_run(sharded(task, DATA, workers=2, epochs=1), fit(task, DATA, epochs=1), task, tolerance=1e-7)


def test_the_device_never_holds_the_model_while_it_is_placed(sharded):
    class Watched(Blocks):
        def place(self, device):
            super().place(device)
            on_device = [each.numel() for each in self.parameters() if each.device.type == DEVICE.type]
            assert 0 < sum(on_device) < WIDTH * WIDTH

    assert sharded(Watched, DATA, workers=2, steps=1).steps == 1


def test_torchs_backends_have_the_private_collectives_that_are_used():
    assert callable(dist.ProcessGroupGloo._allgather_base)
    assert callable(dist.ProcessGroupGloo._reduce_scatter_base)
