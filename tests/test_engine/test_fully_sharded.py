"""With every weight sharded, the same task computes what a plain loop and the other modes compute."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt
from support.blocks import WIDTH, Block, Blocks, Routed, muon_and_adamw
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.pool import Fault
from support.tasks import Mlp, sgd, table

# The last step has 2 rows, so all workers but one are idle in it.
DATA = table(26)


@pytest.fixture
def sharded(fit):
    return partial(fit, optimize="fully_sharded", workers=3)


class Checkpointed(Blocks):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant

    def run_blocks(self, hidden, batch):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        return hidden


class Tied(Blocks):
    """One weight is in two blocks. Another is read outside its block, and all are read for a penalty."""

    def __init__(self):
        super().__init__()
        self.blocks[2].linear.weight = self.blocks[0].linear.weight

    def compute_loss(self, batch):
        outside = (self.inlet(batch["x"]) @ self.blocks[1].linear.weight).square().mean()
        penalty = sum(each.square().sum() for each in self.parameters())
        return super().compute_loss(batch) + outside + 1e-4 * penalty


class PartlyFrozen(Blocks):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)


class GradientPenalty(Blocks):
    """It runs a backward pass inside the forward pass, and then differentiates that."""

    def compute_loss(self, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.logits({**batch, "x": x})[:, 0].sum(), x, create_graph=True)
        return super().compute_loss(batch) + slope.square().sum(1).mean()


class KeepsAView(Blocks):
    def compute_loss(self, batch):
        if not hasattr(self, "view"):
            self.view = self.blocks[1].linear.weight.detach()[:3]
        early = (self.inlet(batch["x"]) * self.view.sum(0)).square().mean()
        return super().compute_loss(batch) + early


class Binarizes(Blocks):
    """It changes a converted copy of a weight behind autograd's back, as a straight-through estimator does."""

    def run_blocks(self, hidden, batch):
        weight = self.blocks[1].linear.weight.to(torch.float32)
        weight.data = weight.data.sign() / 16
        return F.linear(hidden.float(), weight).double()


class Nested(Blocks):
    def configure_sharding(self):
        return [self.blocks, self.blocks[1].linear, self.embedding]


class ChannelsLast(Blocks):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(WIDTH, WIDTH, 2, padding=1)

    def place(self, device):
        self.to(device, memory_format=torch.channels_last)

    def run_blocks(self, hidden, batch):
        return self.convolution(hidden[:, :, None, None]).mean((2, 3))


TASKS = [Blocks, Routed, Checkpointed, Tied, PartlyFrozen, GradientPenalty, KeepsAView, Nested, ChannelsLast]


@pytest.mark.parametrize(
    ("task", "workers"),
    [(Blocks, 0), (Routed, 2), (Routed, 4), (partial(Checkpointed, True), 2), *((each, 3) for each in TASKS)],
)
def test_it_matches_a_plain_loop(sharded, task, workers):
    result = sharded(task, DATA, workers=workers, clip_grad_norm=0.5)
    assert_matches_plain(result, task, plain_loop(task, DATA, clip=0.5), tolerance=1e-7)


@pytest.mark.parametrize(
    "optimizer",
    [sgd, partial(torch.optim.Adagrad, initial_accumulator_value=0.1), torch.optim.Adafactor],
    ids=["sgd", "adagrad", "adafactor"],
)
def test_other_optimizers_match_a_plain_loop_through_a_kill(sharded, optimizer):
    task = partial(Routed, optimizer)
    result = sharded(task, DATA, workers=(2, 3), faults=[Fault(7, "kill", (1,))])
    assert len(result.recoveries) == 1
    assert_matches_plain(result, task, plain_loop(task, DATA))


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Routed, {"micro_batch_size": 2, "batch_size": 22}),
        (partial(Routed, muon_and_adamw), {}),
        (Routed, {"precision": "bf16"}),
        (Checkpointed, {"precision": "fp16"}),
        (Tied, {}),
    ],
    ids=["11 micro-batches", "muon", "bf16", "fp16", "tied"],
)
def test_bitwise_gives_the_bits_of_one_process(fit, task, settings):
    torch.set_default_dtype(torch.float32)
    run = partial(fit, task, DATA, table(8, seed=1), bitwise=True, clip_grad_norm=0.5, **settings)
    alone = run()
    for workers in (2, 3):
        assert_same_run(run(workers=workers, optimize="fully_sharded"), alone, task, tolerance=0)


def test_a_changed_copy_of_a_weight_is_what_backward_uses(fit, sharded):
    run = {"bitwise": True, "epochs": 1}
    assert_same_run(sharded(Binarizes, DATA, **run), fit(Binarizes, DATA, **run), Binarizes, tolerance=0)


def test_a_gradient_that_is_a_view_of_an_activations_is_not_overwritten(fit, sharded):
    class Positions(Mlp):
        def __init__(self):
            super().__init__(width=WIDTH)
            self.positions = nn.Parameter(torch.zeros(WIDTH, WIDTH))

        def compute_loss(self, batch):
            grid = self.net[0](batch["x"])[:, None].repeat(1, WIDTH, 1) + self.positions.unsqueeze(0)
            return F.cross_entropy(self.net[1:](grid).mean(1), batch["y"])

    run = {"bitwise": True, "batch_size": 2, "micro_batch_size": 1, "steps": 2}
    assert_same_run(
        sharded(Positions, DATA, workers=2, **run), fit(Positions, DATA, **run), Positions, tolerance=0
    )


def test_torchs_encoder_validates_by_the_same_fused_path(fit, sharded):
    class Encoded(Blocks):
        def __init__(self):
            super().__init__(depth=0)
            layer = nn.TransformerEncoderLayer(192, 2, 64, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)

        def logits(self, batch):
            tokens = self.embedding(batch["id"][:, None] + torch.arange(4))[..., :192]
            return self.encoder(tokens, src_key_padding_mask=torch.arange(4) > batch["y"][:, None]).mean(1)

    torch.set_default_dtype(torch.float32)
    arguments, run = (Encoded, DATA, table(8, seed=1)), {"bitwise": True, "epochs": 1}
    assert_same_run(sharded(*arguments, **run), fit(*arguments, **run), Encoded, tolerance=0)


def test_a_unit_that_is_most_of_the_model_gets_a_warning(sharded, caplog):
    class Undivided(Blocks):
        def configure_sharding(self):
            return []

    sharded(partial(Blocks, depth=8), DATA, steps=1, workers=0)
    assert "configure_sharding" not in caplog.text
    sharded(partial(Undivided, depth=8), DATA, steps=1, workers=0)
    assert "embedding.weight and 8 more weights are gathered together" in caplog.text


def test_bitwise_counts_metrics_loss_weights_and_sparse_gradients_in_the_order_of_one_process(fit):
    class Counted(Blocks):
        def __init__(self):
            super().__init__(partial(torch.optim.SGD, lr=0.01), depth=1)
            self.table = nn.Embedding(400, WIDTH, sparse=True)

        def loss_weight(self, batch):
            return batch["id"].sum() + 1

        def compute_loss(self, batch):
            loss = super().compute_loss(batch) * self.table(batch["y"]).square().mean()
            return {"loss": loss, "sum": (loss * 1e-3 ** (batch["id"][0] % 5),)}

        def configure_metrics(self):
            from torchmetrics import SumMetric

            return {"sum": SumMetric()}

    torch.set_default_dtype(torch.float32)
    run = partial(fit, Counted, table(48), bitwise=True, batch_size=24, epochs=1)
    assert_same_run(run(workers=3, optimize="fully_sharded"), run(), Counted, tolerance=0)


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_checkpoint_resumes_in_any_mode_at_any_worker_count(fit, bitwise):
    run = partial(fit, Tied, DATA, bitwise=bitwise)
    stages = [("main", 0), ("fully_sharded", 3), ("fully_sharded", 2), ("sharded", 3), ("fully_sharded", 4)]
    for step, (optimize, workers) in enumerate(stages, start=1):
        interrupted(run, step, name="run", optimize=optimize, workers=workers)
    result = run(name="run", optimize="main", workers=2)
    assert_same_run(result, run(), Tied, tolerance=0 if bitwise else 1e-8)


@pytest.mark.parametrize("snapshots", [True, False])
def test_kills_drains_and_growth_end_in_the_calm_bits(fit, eager_snapshots, snapshots):
    run = partial(fit, Routed, DATA, table(8, seed=1), bitwise=True, epochs=4)
    faults = [Fault(6, "kill", (0,)), Fault(14, "drain", (1,)), Fault(21, "add"), Fault(30, "kill", (1,))]
    result = run(workers=(1, 3), optimize="fully_sharded", faults=faults, snapshots=snapshots)
    assert len(result.recoveries) >= 3
    assert_same_run(result, run(), Routed, tolerance=0)


def test_a_new_worker_and_a_survivor_start_again_from_step_0(fit, sharded):
    result = sharded(Blocks, DATA, workers=2, epochs=1, snapshots=False, faults=[Fault(3, "kill", (1,))])
    assert [(each.step, each.workers_after) for each in result.recoveries] == [(0, 2)]
    assert_matches_plain(result, Blocks, plain_loop(Blocks, DATA, epochs=1), tolerance=1e-7)


def test_a_regrouping_does_not_build_the_task_again(sharded, tmp_path):
    def counted():
        with (tmp_path / "builds").open("a") as file:
            file.write("x")
        return Blocks()

    result = sharded(counted, DATA, workers=(1, 3), checkpoint_every=1, faults=[Fault(8, "kill", (0,))])
    assert len(result.recoveries) == 1
    assert (tmp_path / "builds").read_text() == "xxx"


def test_initial_weights_are_loaded_into_the_shards(fit, sharded):
    start = fit(Blocks, DATA, epochs=1).checkpoint
    run = {"initial_weights": start, "epochs": 1}
    assert_same_run(sharded(Blocks, DATA, **run), fit(Blocks, DATA, **run), Blocks, tolerance=1e-8)


def test_a_constructor_with_unseeded_values_starts_from_one_workers(sharded):
    class Unseeded(Blocks):
        def __init__(self):
            super().__init__()
            self.constant = nn.Parameter(torch.empty(WIDTH, WIDTH), requires_grad=False)
            nn.init.constant_(self.constant, torch.Generator().seed() % 1_000_003)

    assert len(rt.load(Unseeded, sharded(Unseeded, DATA, steps=1).checkpoint).constant.unique()) == 1


class Averaged(Blocks):
    """It clamps weights and keeps their moving average, between steps or all around one."""

    def __init__(self, around=False):
        super().__init__(depth=2)
        self.around, self.average = around, copy.deepcopy(self.blocks).requires_grad_(False)

    def run_step(self, step):
        if not self.around:
            step.minimize(self.compute_loss)
        with step.full_parameters(), step.full_parameters():
            weights = list(self.blocks.state_dict().values())
            self.embedding.weight.data = self.embedding.weight.data.clamp(-0.1, 0.1)
            if self.around:
                step.minimize(self.compute_loss)
            torch._foreach_lerp_(list(self.average.state_dict().values()), weights, 0.5)


@pytest.mark.parametrize(("around", "bitwise"), [(False, False), (True, False), (True, True)])
def test_full_parameters_reads_and_writes_whole_weights(fit, sharded, around, bitwise):
    task = partial(Averaged, around)
    expected = fit(task, DATA, bitwise=bitwise)
    assert_same_run(sharded(task, DATA, bitwise=bitwise), expected, task, tolerance=0 if bitwise else 1e-7)


def test_two_losses_update_their_own_optimizers(fit, sharded):
    class Adversaries(Blocks):
        def configure_optimizers(self, total_steps):
            return {"first": sgd(self.blocks[:2].parameters()), "last": sgd(self.blocks[2].parameters())}

        def run_step(self, step):
            step.minimize(self.compute_loss, optimizers="first", name="first")
            step.minimize(lambda batch: -self.compute_loss(batch), optimizers="last", name="last")

    assert_same_run(sharded(Adversaries, DATA), fit(Adversaries, DATA), Adversaries)


@pytest.mark.parametrize("how", ["blocks", "blocks in place", "whole"])
def test_compiled_code_matches_a_plain_loop(sharded, how):
    class Compiled(Blocks):
        def __init__(self):
            super().__init__()
            for number, block in enumerate(self.blocks):
                if how == "blocks":
                    self.blocks[number] = torch.compile(block, backend="aot_eager", fullgraph=True)
                elif how == "blocks in place":
                    block.compile(backend="aot_eager", fullgraph=True)
            if how == "whole":
                self.logits = torch.compile(self.logits, backend="aot_eager")

    assert_matches_plain(sharded(Compiled, table(24), workers=2), Blocks, plain_loop(Blocks, table(24)), 1e-7)


def test_lora_on_gpt2_trains_and_generates_for_different_lengths_on_each_worker(fit, sharded, tmp_path):
    import peft
    import transformers

    config = transformers.GPT2Config(vocab_size=640, n_positions=16, n_embd=160, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = None
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")

    class Tuned(rt.Task):
        def __init__(self):
            super().__init__()
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")
            model.train().activation_checkpointing_enable()
            self.model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True)
            )

        def compute_loss(self, batch):
            tokens = torch.stack([batch["id"], batch["y"], batch["id"] + 1], dim=1)
            return self.model(tokens, labels=tokens).loss

        def validation_step(self, batch):
            made = self.model.generate(batch["id"][:, None], max_new_tokens=1 + int(batch["id"][0]) % 7)
            return {"loss": self.compute_loss(batch), "made": made.double().sum(1).mean()}

        def configure_optimizers(self, total_steps):
            return sgd([each for each in self.parameters() if each.requires_grad])

    arguments, settings = (Tuned, DATA, table(12, seed=1)), {"bitwise": True, "epochs": 1}
    result = sharded(*arguments, **settings)
    assert curve(result, "valid/made")
    assert_same_run(result, fit(*arguments, **settings), Tuned, tolerance=0)


def test_a_weight_that_shares_its_memory_stays_whole_with_a_warning(sharded, caplog):
    class Aliased(Blocks):
        def __init__(self):
            super().__init__()
            self.rows = self.blocks[1].linear.weight.detach()[:5]

        def compute_loss(self, batch):
            return super().compute_loss(batch) + (batch["x"] @ self.rows).square().mean()

    result = sharded(Aliased, DATA)
    assert "Every worker holds all of blocks.1.linear.weight" in caplog.text
    assert_matches_plain(result, Aliased, plain_loop(Aliased, DATA), tolerance=1e-7)


class UsesAWeightBetweenSteps(Blocks):
    def run_step(self, step):
        step.minimize(self.compute_loss)
        self.blocks[1].linear.weight.data.clamp_(-1, 1)


class Renormalizes(Blocks):
    def __init__(self):
        super().__init__()
        self.embedding.max_norm = 0.1


class InitializesFromData(Blocks):
    """It first uses a weight in step 3, although that weight's unit is gathered in every step."""

    def __init__(self):
        super().__init__()
        self.late = nn.Linear(WIDTH, WIDTH)

    def run_blocks(self, hidden, batch):
        if batch["id"][0] != 24:
            return hidden
        self.late.weight.data.mul_(hidden.detach().std())
        return self.late(hidden)


class OverwritesAnActivation(Blocks):
    def run_blocks(self, hidden, batch):
        return hidden.exp().add_(1)


class NamesAStranger(Blocks):
    def configure_sharding(self):
        return [Block()]


class CompiledAcrossBlocks(Blocks):
    def compute_loss(self, batch):
        return F.cross_entropy(torch.compile(self.logits, backend="eager")(batch), batch["y"])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (UsesAWeightBetweenSteps, r"blocks.1.linear.weight is sharded.*full_parameters"),
        (Renormalizes, "A forward pass changed embedding.weight"),
        (InitializesFromData, "A forward pass changed late.weight"),
        (OverwritesAnActivation, "modified by an inplace operation"),
        (NamesAStranger, "configure_sharding must return a list of modules that belong to the task"),
        (CompiledAcrossBlocks, "Compiled code calls the module that holds blocks.0.linear.weight"),
    ],
)
def test_what_can_not_work_raises(sharded, task, message):
    with pytest.raises(rt.TaskError, match=message):
        sharded(task, DATA, epochs=1, bitwise=task is CompiledAcrossBlocks)


def test_a_released_task_may_have_an_attribute_named_like_the_new_hook(sharded):
    class Older(Blocks):
        def __init__(self):
            super().__init__()
            self.configure_sharding = False

    assert sharded(Older, DATA, steps=1).steps == 1
