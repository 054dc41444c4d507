"""A fully sharded model trains on workers that have less memory than its weights alone would take."""

import re
import resource
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt
from raytrainer._worker.allocator import unmap_freed_memory
from support.plain import curve, plain_loop
from support.pool import Fault, Pool
from support.tasks import table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WIDTH, DEPTH = 1024, 80
WEIGHTS = 4 * WIDTH * WIDTH * DEPTH
DATA = table(24)


class Deep(rt.Task):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(7)
        self.checkpointed, self.inlet = checkpointed, nn.Linear(5, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def compute_loss(self, batch):
        hidden = self.inlet(batch["x"].float())
        for layer in self.layers:
            change = checkpoint(layer, hidden, use_reentrant=False) if self.checkpointed else layer(hidden)
            hidden = hidden + 0.1 * change
        return F.cross_entropy(hidden[:, :3], batch["y"])

    def configure_optimizers(self, total_steps):
        return torch.optim.SGD(self.parameters(), 0.01)


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cap(_):
    """Only private memory can be capped, so the tests also check the peak, which counts mapped files too."""
    unmap_freed_memory()
    resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + WEIGHTS, resource.RLIM_INFINITY))
    torch.memory_at_start = status_bytes("VmRSS")


def assert_never_held_the_weights(fit):
    growth = fit.worker_group.inspect(lambda _: status_bytes("VmHWM") - torch.memory_at_start)
    assert max(growth) < WEIGHTS


@pytest.fixture
def pool():
    """Each test gets new processes, since what an earlier one left behind would count against the cap."""
    with Pool(4, cap) as processes:
        yield processes


@pytest.fixture
def capped(fit):
    torch.set_default_dtype(torch.float32)
    return partial(fit, workers=4, optimize="fully_sharded", snapshots=False, epochs=1)


def test_it_trains_saves_and_recovers_from_a_kill(capped, fit):
    result = capped(Deep, DATA, table(6), checkpoint_every=1, faults=[Fault(6, "kill", (1,))])
    assert [each.step for each in result.recoveries] == [1]
    assert curve(result, "train/loss") == pytest.approx(plain_loop(Deep, DATA, epochs=1).losses, abs=1e-5)
    assert_never_held_the_weights(fit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpointed", "settings"),
    [
        (False, {"precision": "bf16"}),
        (True, {}),
        (False, {"bitwise": True, "micro_batch_size": 2, "batch_size": 16}),
    ],
    ids=["autocast", "activation checkpointing", "bitwise"],
)
def test_it_starts_from_the_weights_of_one_process(capped, fit, checkpointed, settings):
    start = fit(Deep, DATA, steps=1).checkpoint
    assert capped(partial(Deep, checkpointed), DATA, initial_weights=start, **settings).steps == 2
    assert_never_held_the_weights(fit)


@pytest.mark.slow
def test_it_loads_with_from_pretrained_and_converts_the_type(capped, pool, tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=64, n_positions=4, n_embd=512, n_layer=27, n_head=4)
    config.bos_token_id = config.eos_token_id = None
    transformers.GPT2Model(config).bfloat16().save_pretrained(tmp_path / "gpt2")

    class Pretrained(Deep):
        def __init__(self):
            rt.Task.__init__(self)
            self.model = transformers.GPT2Model.from_pretrained(tmp_path / "gpt2", dtype=torch.float32)
            assert sum(each.nbytes for each in self.parameters()) > WEIGHTS

        def compute_loss(self, batch):
            return F.cross_entropy(self.model(batch["id"][:, None]).last_hidden_state[:, 0, :3], batch["y"])

    def cap_after_the_imports(_):
        from transformers import GPT2Model  # noqa: F401

        cap(None)

    pool.ask(dict.fromkeys(range(4), cap_after_the_imports))
    assert capped(Pretrained, DATA).steps == 2


def test_the_same_workers_can_not_train_it_with_whole_weights(capped):
    with pytest.raises(rt.Error, match="memory"):
        capped(Deep, DATA, optimize="sharded")
