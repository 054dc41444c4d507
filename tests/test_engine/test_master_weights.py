"""Workers compute with bfloat16 weights, while owners update and save float32 ones."""

import copy
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_engine.test_optimizer_state import ScheduleFree
from torch import nn, optim

import raytrainer as rt
from raytrainer._checkpoint import fingerprint
from support.blocks import WIDTH, Blocks, muon_and_adamw
from support.masters import SETTINGS, master_loop
from support.memory import estimate_of
from support.plain import assert_same_run, curve, interrupted, tensors, weights
from support.pool import Fault
from support.tasks import sgd, table

DATA = table(36)
MODES = ["main", "sharded", "fully_sharded"]
SLOW = pytest.mark.slow
fused_adamw = partial(optim.AdamW, lr=0.002, fused=True)


@pytest.fixture
def run(fit):
    torch.set_default_dtype(torch.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The plain loop must split its sums as a bitwise worker does.
    yield partial(fit, epochs=1, **SETTINGS)
    torch.set_num_threads(threads)


def assert_has_weights(result, task, expected):
    torch.testing.assert_close(weights(task, result.checkpoint), expected.state_dict(), atol=0, rtol=0)


def held_in_bfloat16(worker):
    return {name for name, each in worker.engine.task.named_parameters() if each.dtype == torch.bfloat16}


class Tied(Blocks):
    """It has a sharded weight and a small one under two names each, and a frozen one."""

    def __init__(self, optimizer=fused_adamw):
        super().__init__(optimizer)
        self.blocks[2].linear.weight, self.twin = self.blocks[0].linear.weight, self.inlet
        self.blocks[1].requires_grad_(False)


@pytest.mark.parametrize(
    ("optimizer", "optimize", "workers"),
    [
        (fused_adamw, "sharded", 0),
        (fused_adamw, "main", 2),
        pytest.param(fused_adamw, "sharded", 4, marks=SLOW),
        (fused_adamw, "fully_sharded", 3),
        pytest.param(partial(optim.Adagrad, initial_accumulator_value=0.1), "fully_sharded", 2, marks=SLOW),
        pytest.param(ScheduleFree, "sharded", 2, marks=SLOW),
        (ScheduleFree, "fully_sharded", 2),
    ],
)
def test_bitwise_has_the_bits_of_a_plain_loop(run, optimizer, optimize, workers):
    task = partial(Tied, optimizer)
    result = run(task, DATA, bitwise=True, clip_grad_norm=0.5, optimize=optimize, workers=workers)
    norms = curve(result, "train/grad_norm")
    plain = master_loop(task, DATA, factors=[0.5 / (norm + 1e-6) for norm in norms])
    assert norms == pytest.approx(plain.norms, rel=1e-5)
    assert_has_weights(result, task, plain.task)


@SLOW
def test_muon_has_the_bits_of_a_plain_loop(run):
    def optimizers(parameters):
        both = muon_and_adamw(parameters)
        both["others"].param_groups[0]["fused"] = True
        return both

    task = partial(Blocks, optimizers, depth=1)
    result = run(task, DATA, bitwise=True, optimize="fully_sharded", workers=2)
    assert_has_weights(result, task, master_loop(task, DATA).task)


@pytest.mark.parametrize("optimize", [pytest.param(MODES[0], marks=SLOW), *MODES[1:]])
@pytest.mark.parametrize("optimizer", [sgd, pytest.param(ScheduleFree, marks=SLOW)])
def test_slices_follow_a_plain_loop_through_a_resume(run, optimize, optimizer):
    task = partial(Tied, optimizer)
    run = partial(run, task, DATA, name="run", optimize=optimize, clip_grad_norm=0.1)
    interrupted(run, 1, workers=2)
    result = run(workers=3)
    factors = [0.1 / norm for norm in curve(result, "train/grad_norm")]
    initial, trained = task().state_dict(), weights(task, result.checkpoint)
    for name, expected in master_loop(task, DATA, factors=factors).task.state_dict().items():
        assert (trained[name] - expected).norm() <= 0.03 * (expected - initial[name]).norm(), name


class Slope(rt.Task):
    """Every weight has the gradient 1, and starts from a value that bfloat16 can't hold."""

    START, RATE = 1 + 2**-20, 2**-14

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.large = nn.Parameter(torch.full((WIDTH, WIDTH), self.START, dtype=dtype))
        self.small = nn.Parameter(torch.full((7, 3), self.START, dtype=dtype))

    def compute_loss(self, batch):
        return self.large.float().sum() + self.small.float().sum()

    def configure_optimizers(self, total_steps):
        return optim.SGD(self.parameters(), self.RATE)


def saved_values(checkpoint):
    """The distinct values in each of a `Slope`'s weights."""
    return [each.unique().tolist() for each in weights(Slope, checkpoint).values()]


@pytest.mark.parametrize("optimize", MODES)
def test_updates_too_small_for_bfloat16_add_up_from_the_unrounded_initial_weights(run, fit, optimize):
    first = run(Slope, DATA, optimize=optimize, workers=3)
    assert fit.worker_group.inspect(held_in_bfloat16) == [{"large", "small"}] * 3
    assert saved_values(first.checkpoint) == [[Slope.START - 3 * Slope.RATE]] * 2
    second = run(Slope, DATA, optimize=optimize, workers=2, initial_weights=first.checkpoint)
    assert saved_values(second.checkpoint) == [[Slope.START - 6 * Slope.RATE]] * 2


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
def test_weights_that_a_partial_load_leaves_alone_stay_unrounded(run, optimize):
    class Small(Slope):
        def __init__(self):
            super().__init__()
            del self.large

        def compute_loss(self, batch):
            return self.small.float().sum()

    settings = {"initial_weights": run(Small, DATA).checkpoint, "allow_changes": ["model"]}
    result = run(Slope, DATA, optimize=optimize, workers=2, **settings)
    assert saved_values(result.checkpoint) == [[Slope.START - steps * Slope.RATE] for steps in (3, 6)]


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
def test_a_model_that_is_built_in_bfloat16_gets_masters_too(run, optimize):
    run = partial(run, partial(Slope, torch.bfloat16), DATA, name="run", optimize=optimize)
    interrupted(run, 1, workers=2)
    assert saved_values(run(workers=3).checkpoint) == [[1 - 3 * Slope.RATE]] * 2


@pytest.mark.parametrize("optimizer", [optim.Adagrad, optim.AdamW])
def test_the_state_of_a_bfloat16_model_becomes_float32_when_masters_are_switched_on(run, fit, optimizer):
    class Stateful(Slope):
        def configure_optimizers(self, total_steps):
            return optimizer(self.parameters())

    def state_types(worker):
        states = worker.engine.optimizers["default"].optimizer.state.values()
        return {value.dtype for state in states for value in state.values()}

    run = partial(run, partial(Stateful, torch.bfloat16), DATA, workers=2)
    run()
    assert fit.worker_group.inspect(state_types) == [{torch.float32}] * 2
    interrupted(run, 1, name="run", master_weights=False)
    run(name="run", allow_changes=["plan.master_weights"])
    assert fit.worker_group.inspect(state_types) == [{torch.float32}] * 2


def test_a_fully_sharded_owner_adds_micro_batches_in_float32(run):
    class Uneven(Slope):
        def compute_loss(self, batch):
            return self.large.float().sum() * (4 if batch["id"][0] == 0 else 2**-7)

    result = run(Uneven, table(12), optimize="fully_sharded", workers=2)
    assert saved_values(result.checkpoint)[0] == [Slope.START - Slope.RATE * (1 + 3 * 2**-9)]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=SLOW)])
def test_an_embedding_adds_the_gradients_of_a_repeated_index_in_float32(run, compiled):
    class Repeating(rt.Task):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(WIDTH, WIDTH), freeze=False, padding_idx=1)
            if compiled:
                self.table.compile(backend="aot_eager", fullgraph=True)

        def compute_loss(self, batch):
            return self.table(torch.arange(2000) % 2).float().sum()

        def configure_optimizers(self, total_steps):
            return optim.SGD(self.parameters(), 1)

    result = run(Repeating, table(12), optimize="fully_sharded", workers=2)
    assert rt.load(Repeating, result.checkpoint).table.weight[:3, 0].tolist() == [-1000, 0, 0]


def test_kills_growth_and_resumes_in_other_modes_end_in_the_calm_bits(run, eager_snapshots, caplog):
    run = partial(run, Tied, DATA, table(8, seed=1), bitwise=True, epochs=3)
    interrupted(run, 1, name="run", optimize="main", workers=2)
    interrupted(run, 5, name="run", optimize="fully_sharded", workers=(1, 3), faults=[Fault(7, "kill", (0,))])
    result = run(name="run", workers=(1, 3), faults=[Fault(5, "kill", (1,)), Fault(11, "add")])
    assert len(result.recoveries) == 3
    assert "built again" not in caplog.text
    assert_same_run(result, run(), Tied, tolerance=0)


class Averaged(Blocks):
    """It makes changes that bfloat16 would round away, between steps or all around one."""

    def __init__(self, around=False):
        super().__init__(fused_adamw, depth=1)
        self.around, self.average = around, copy.deepcopy(self.blocks).requires_grad_(False)

    def configure_optimizers(self, total_steps):
        return self.optimizer(self.parameters())

    def run_step(self, step):
        if not self.around:
            step.minimize(self.compute_loss)
        with step.full_parameters(), step.full_parameters():
            current = list(self.blocks.state_dict().values())
            if self.around:
                step.minimize(self.compute_loss)
            self.adjust(current)

    def adjust(self, current=None):
        self.embedding.weight.data = self.embedding.weight.data.clamp(-0.1, 0.1)
        self.inlet.weight.detach().mul_(0.9999)
        current = current or list(self.blocks.state_dict().values())
        torch._foreach_lerp_(list(self.average.state_dict().values()), current, 0.01)


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
@pytest.mark.parametrize("around", [pytest.param(False, marks=SLOW), True])
def test_full_parameters_reads_and_writes_the_float32_weights(run, optimize, around, caplog):
    result = run(partial(Averaged, around), DATA, bitwise=True, optimize=optimize, workers=2)
    assert_has_weights(result, Averaged, master_loop(Averaged, DATA, after_step=Averaged.adjust).task)
    assert not caplog.messages


@pytest.mark.parametrize("optimize", MODES)
def test_full_parameters_joins_slices_and_outlasts_a_skipped_update(run, optimize):
    class Skipping(Slope):
        def run_step(self, step):
            with step.full_parameters():
                step.minimize(lambda batch: self.loss_in_a_block(step) * (step.index != 1 or torch.nan))
                for each in self.parameters():
                    each.detach().copy_(each.detach().flip(0) + 2**-18)

        def loss_in_a_block(self, step):
            with step.full_parameters():
                assert self.large.dtype == torch.bfloat16
                return self.compute_loss(None)

    result = run(Skipping, DATA, optimize=optimize, workers=3, on_nonfinite="skip")
    assert saved_values(result.checkpoint) == [[Slope.START - 2 * Slope.RATE + 3 * 2**-18]] * 2


@pytest.mark.parametrize(
    ("write", "warns"),
    [
        (lambda weight: weight.detach()[::2].fill_(0.5), True),
        (lambda weight: weight.data[::2].fill_(0.5), False),
        (
            lambda weight: setattr(weight, "data", weight.float().index_fill(0, torch.arange(0, 7, 2), 0.5)),
            True,
        ),
    ],
    ids=["in place", "through data", "promoted"],
)
def test_a_write_outside_full_parameters_is_kept_and_spares_the_other_elements(run, write, warns, caplog):
    class Writing(Slope):
        def run_step(self, step):
            super().run_step(step)
            if step.index == 1:
                write(self.small)

    for steps in (2, 3):  # A save comes next, or an update.
        small = rt.load(Slope, run(Writing, DATA, workers=2, steps=steps).checkpoint).small
        assert small[::2].unique().tolist() == [0.5 - (steps - 2) * Slope.RATE]
        assert small[1::2].unique().tolist() == [Slope.START - steps * Slope.RATE]
    assert ("run_step writes to small in bfloat16" in caplog.text) == warns


def test_a_save_between_a_write_and_its_undoing_changes_no_bit(run):
    class Flipping(Slope):
        def run_step(self, step):
            if step.index == 1:
                self.small.data.neg_()
            super().run_step(step)
            if step.index == 0:
                self.small.data.neg_()

    assert_same_run(run(Flipping, DATA, checkpoint_every=1), run(Flipping, DATA), Slope, tolerance=0)


def test_an_optimizer_may_assign_to_data_and_keep_notes_on_its_parameters(run):
    class Assigning(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters := list(parameters), {})
            self.rates = dict.fromkeys(map(id, parameters), Slope.RATE)

        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data = each.data - self.rates[id(each)] * each.grad

    class Custom(Slope):
        def configure_optimizers(self, total_steps):
            return Assigning(self.parameters())

    result = run(Custom, DATA, optimize="main", workers=2)
    assert saved_values(result.checkpoint) == [[Slope.START - 3 * Slope.RATE]] * 2


class Varied(rt.Task):
    """It has every kind of parameter that must keep its type, among some that need not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(7)
        self.inlet, self.late = nn.Linear(5, 8), nn.Linear(8, 8).requires_grad_(False)
        self.frozen, self.table = nn.Linear(8, 8).requires_grad_(False), nn.Embedding(50, 8, sparse=True)
        self.convolution = nn.Conv2d(2, 2, 1).to(memory_format=torch.channels_last)
        self.norms = nn.Sequential(nn.BatchNorm2d(2), nn.LayerNorm((2, 2)), nn.GroupNorm(1, 2))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.old_spectral = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.recurrent, self.bilinear = nn.GRU(8, 8), nn.Bilinear(8, 8, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.viewed, self.wide = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 3).double())
        self.view = self.viewed.detach()[0]

    def compute_loss(self, batch):
        hidden = self.frozen(self.late(self.inlet(batch["x"].float()))) + self.table(batch["id"])
        hidden = self.norms(self.convolution(hidden.view(-1, 2, 2, 2))).flatten(1)
        hidden = self.recurrent(self.old_spectral(self.spectral(hidden)).float())[0]
        hidden = self.bilinear(hidden.float(), hidden.float())
        hidden = self.encoder(hidden[:, None])[:, 0] @ self.viewed + self.view
        return F.cross_entropy(hidden.double() @ self.wide, batch["y"])

    def configure_optimizers(self, total_steps):
        return optim.SGD(self.parameters(), 1e-3)

    def run_step(self, step):
        self.late.requires_grad_(step.index > 0)
        super().run_step(step)


def test_only_the_matrices_that_are_trained_from_the_start_are_rounded(run, fit):
    result = run(Varied, DATA, table(8, seed=1), workers=2)
    encoder = ["self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight"]
    expected = {"inlet.weight", "convolution.weight", *(f"encoder.{name}" for name in encoder)}
    assert fit.worker_group.inspect(held_in_bfloat16) == [expected] * 2
    initial, trained = Varied(), rt.load(Varied, result.checkpoint)
    assert torch.equal(trained.frozen.weight, initial.frozen.weight)
    assert not torch.equal(trained.late.weight, initial.late.weight)


@pytest.mark.parametrize(
    ("dtype", "warning"),
    [
        (torch.float64, "has no effect"),
        (torch.float16, "large is trained in half precision without a master"),
    ],
)
def test_a_task_that_gets_no_masters_gets_a_warning(run, dtype, warning, caplog):
    run(partial(Slope, dtype), DATA)
    (message,) = caplog.messages
    assert warning in message


def test_an_operation_that_mixes_the_two_types_gets_advice(run):
    class Mixing(Slope):
        def run_step(self, step):
            torch.zeros(7, 3).lerp_(self.small.detach(), 0.1)

    with pytest.raises(rt.TaskError, match=r"master_weights.*full_parameters"):
        run(Mixing, DATA)


def test_evaluate_scores_the_float32_weights_under_autocast(run):
    result = run(Tied, DATA, valid := table(3, seed=1))
    with torch.autocast("cpu", torch.bfloat16):
        expected = rt.load(Tied, result.checkpoint).compute_loss(tensors(valid)).item()
    scores = rt.evaluate(Tied, valid, checkpoint=result.checkpoint, cluster=rt.Cluster(workers=0))
    assert scores["loss"] == pytest.approx(expected, rel=1e-6)
    assert result.metrics["valid/loss"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_it_needs_bf16(precision):
    with pytest.raises(rt.ConfigError, match=r"Plan\.precision .* 'bf16' with master_weights"):
        rt.Plan(batch_size=1, epochs=1, precision=precision, master_weights=True)


def test_a_checkpoint_from_before_the_setting_counts_as_having_it_off(run, monkeypatch):
    def without_the_field(plan):
        return {name: value for name, value in asdict(plan).items() if name != "master_weights"}

    run = partial(run, Slope, DATA, name="run")
    with monkeypatch.context() as older:
        older.setattr(fingerprint, "asdict", without_the_field)
        checkpoint = interrupted(run, 1, master_weights=False).checkpoint
    assert "plan.master_weights" not in Path(checkpoint, "manifest.json").read_text()
    with pytest.raises(
        rt.ConfigError, match=r"master_weights: was false, is now true\n.*\['plan.master_weights'\]"
    ):
        run()
    interrupted(run, 2, allow_changes=["plan.master_weights"])
    result = run(master_weights=False, allow_changes=["plan.master_weights"])
    assert saved_values(result.checkpoint) == [[Slope.START - 3 * Slope.RATE]] * 2


@pytest.mark.parametrize("optimize", MODES)
def test_the_estimate_gives_the_bytes_that_each_rank_holds(run, fit, optimize):
    def held(worker):
        engine = worker.engine
        sharded = engine.strategy._model.weights if engine.has_sharded_weights else {}
        whole = [each for name, each in engine.task.named_parameters() if name not in sharded]
        own = [*(each.own_flat for each in sharded.values()), *engine.strategy.masters.values.values()]
        states = engine.optimizers["default"].optimizer.state.values()
        moments = [each for state in states for each in state.values() if each.ndim]
        return tuple(sum(each.untyped_storage().nbytes() for each in kind) for kind in (whole + own, moments))

    run(Tied, table(12), optimize=optimize, workers=3)
    estimate = estimate_of(Tied(), optimize, master_weights=True)
    needs = [each.host for each in estimate.by_rank(3)]
    assert [(each.weights, each.state) for each in needs] == fit.worker_group.inspect(held)
    for bounds, each in zip(estimate.lower_bounds(3, estimate.trainable), needs, strict=True):
        assert each.weights + each.state <= bounds["host"] <= each.total
