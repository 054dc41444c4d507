"""A step computes what a plain loop computes, on any workers and in either mode."""

import copy
import math
import random
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt
from support.plain import assert_matches_plain, assert_same_run, curve, plain_loop, tensors, weights
from support.tasks import Mlp, Noisy, adamw, sgd, table

MODES = ["main", "sharded"]
# Up to three share memory. Four send their gradients from inside the backward pass.
clusters = pytest.mark.parametrize(
    ("workers", "optimize"), [(0, "sharded"), (2, "main"), (3, "sharded"), (4, "sharded")]
)


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("optimize", MODES)
@pytest.mark.parametrize("workers", [0, 1, 2, 3, 4])
def test_training_matches_a_plain_loop_with_a_short_last_step(fit, workers, optimize, optimizer):
    task = partial(Mlp, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR)
    result, plain = fit(task, table(), workers=workers, optimize=optimize), plain_loop(task, table())
    assert (result.steps, result.epochs, result.reason) == (10, 2, "completed")
    assert_matches_plain(result, task, plain)
    assert curve(result, "train/lr") == pytest.approx(plain.rates, abs=1e-15)


@clusters
def test_clipping_uses_the_global_norm(fit, workers, optimize):
    result = fit(Mlp, table(), workers=workers, optimize=optimize, clip_grad_norm=0.1)
    plain = plain_loop(Mlp, table(), clip=0.1)
    assert min(plain.norms) > 0.1
    assert_matches_plain(result, Mlp, plain)


@pytest.mark.parametrize("optimize", MODES)
def test_two_rows_train_on_four_workers(fit, optimize):
    result = fit(Mlp, table(2), workers=4, optimize=optimize, micro_batch_size=1)
    assert_matches_plain(result, Mlp, plain_loop(Mlp, table(2)))


def test_drop_last_leaves_the_short_step_out(fit):
    assert_matches_plain(fit(Mlp, table(), workers=2, drop_last=True), Mlp, plain_loop(Mlp, table()[:48]))


def token_table(lengths):
    labels = np.random.default_rng(0).integers(0, 3, (len(lengths), 100))
    labels[np.arange(100) >= np.array(lengths)[:, None]] = -100
    return table(len(lengths)).append_column("labels", pa.array(list(labels)))


class Tokens(Mlp):
    def token_loss(self, batch):
        return F.cross_entropy(self.net(batch["x"])[:, :, None].expand(-1, -1, 100), batch["labels"])

    def compute_loss(self, batch):
        return self.token_loss(batch)

    def loss_weight(self, batch):
        return (batch["labels"] != -100).sum()


@pytest.mark.parametrize("optimize", MODES)
@pytest.mark.parametrize("micro_batch_size", [1, 4, 32])
def test_the_loss_is_a_mean_over_all_tokens_of_the_step(fit, micro_batch_size, optimize):
    data = token_table([1] * 10 + [0] * 22 + [100] * 10 + [0] * 22)
    result = fit(
        Tokens, data, data, workers=2, optimize=optimize, batch_size=64, micro_batch_size=micro_batch_size
    )
    plain = plain_loop(Tokens, data, batch_size=64)
    assert_matches_plain(result, Tokens, plain)
    assert result.metrics["valid/loss"] == pytest.approx(
        plain.task.compute_loss(tensors(data)).item(), abs=1e-9
    )


@clusters
def test_a_step_with_all_labels_masked_makes_no_update_and_says_so(fit, workers, optimize, caplog):
    data = token_table([0] * 6 + [5] * 6 + [0] * 12 + [7] * 12)
    task = partial(Tokens, adamw, torch.optim.lr_scheduler.CosineAnnealingLR)
    result = fit(task, data, workers=workers, optimize=optimize, epochs=1)
    assert_matches_plain(result, task, plain_loop(task, data, epochs=1, skip=[2]))
    assert result.metrics["train/skipped_steps"] == 1
    assert "Step 2 made no update: all its rows have a loss weight of 0" in caplog.text


class TwoTerms(Tokens):
    def compute_loss(self, batch):
        classes = torch.tensor([1.0, 5.0, 0.2])
        return {
            "tokens": self.token_loss(batch),
            "rows": F.cross_entropy(self.net(batch["x"]), batch["y"], classes),
        }

    def loss_weight(self, batch):
        return {"tokens": super().loss_weight(batch), "rows": torch.tensor([1.0, 5.0, 0.2])[batch["y"]].sum()}


@clusters
def test_each_summed_term_is_a_mean_over_its_own_weight(fit, workers, optimize):
    data = token_table([0, 0, 0, *range(1, 28)])
    result = fit(TwoTerms, data, workers=workers, optimize=optimize)
    assert_matches_plain(result, TwoTerms, plain_loop(TwoTerms, data))
    terms = np.add(curve(result, "train/tokens"), curve(result, "train/rows"))
    assert curve(result, "train/loss") == pytest.approx(terms)


class Heads(Mlp):
    def __init__(self):
        super().__init__(adamw)
        self.rare, self.never = nn.Linear(5, 3), nn.Linear(5, 3)

    def compute_loss(self, batch):
        loss, rare = super().compute_loss(batch), batch["id"] == 22
        return loss + self.rare(batch["x"][rare]).square().sum() / len(rare) if rare.any() else loss


@clusters
def test_a_head_moves_only_in_the_steps_that_use_it(fit, workers, optimize):
    result = fit(Heads, table(), workers=workers, optimize=optimize)
    assert_matches_plain(result, Heads, plain_loop(Heads, table()))
    assert torch.equal(weights(Heads, result.checkpoint)["never.weight"], Heads().never.weight)


class Recomputed(Mlp):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = nn.Linear(3, 3), reentrant
        self.large = nn.Embedding(1 << 18, 1)  # A small model's gradients are sent only after backward.
        self.head = nn.Linear(3, 3)

    def compute_loss(self, batch):
        hidden = self.net(batch["x"])
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(hidden), batch["y"])


def test_activation_checkpointing_matches_or_is_refused(fit):
    for reentrant, workers in [(False, 2), (False, 4), (True, 2)]:
        task = partial(Recomputed, reentrant)
        assert_matches_plain(fit(task, table(), workers=workers), task, plain_loop(task, table()))
    with pytest.raises(rt.TaskError, match="use_reentrant=False"):
        fit(partial(Recomputed, reentrant=True), table(), workers=4)


class ChannelsLast(Mlp):
    def __init__(self):
        super().__init__(lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True))
        self.conv = nn.Conv2d(5, 5, 2).to(memory_format=torch.channels_last)

    def compute_loss(self, batch):
        image = batch["x"][:, :, None, None] * torch.tensor([[1.0, -2.0], [0.5, 3.0]])
        return super().compute_loss({**batch, "x": self.conv(image).flatten(1)})


@clusters
def test_channels_last_weights_match_under_a_fused_kernel_and_a_resume(fit, workers, optimize):
    fit(ChannelsLast, table(), workers=2, epochs=1, name="run")
    result = fit(ChannelsLast, table(), workers=workers, optimize=optimize, name="run")
    assert_matches_plain(result, ChannelsLast, plain_loop(ChannelsLast, table()))


class Random(Noisy):
    def compute_loss(self, batch):
        return super().compute_loss(
            {**batch, "x": batch["x"] * random.uniform(0.9, 1.1) + np.random.rand() / 9}
        )


@pytest.mark.parametrize("optimize", MODES)
@pytest.mark.parametrize("workers", [2, 3, 4])
def test_randomness_and_batchnorm_ignore_the_worker_count(fit, workers, optimize):
    run = partial(fit, Random, table(), table(20, seed=1), shuffle=True)
    assert_same_run(run(workers=workers, optimize=optimize), run(workers=0), Random)


def test_every_micro_batch_and_seed_draws_other_numbers_and_the_callers_generator_is_left_alone(fit):
    draws = []

    class Drawing(Mlp):
        def compute_loss(self, batch):
            draws.extend([torch.rand(()).item(), np.random.rand(), random.random()])
            return super().compute_loss(batch)

    before = torch.get_rng_state()
    fit(Drawing, table(24), seed=0)
    fit(Drawing, table(24), seed=2**32)
    assert len(set(draws)) == len(draws) == 2 * 16 * 3
    assert torch.equal(torch.get_rng_state(), before)


class Normed(Mlp):
    def __init__(self):
        super().__init__()
        self.net.insert(0, nn.BatchNorm1d(5))
        self.register_buffer("large", torch.zeros(20_000))

    def compute_loss(self, batch):
        if self.training:
            self.large = self.large + batch["id"].sum()
        return super().compute_loss(batch)


@clusters
def test_buffers_follow_each_steps_first_micro_batch_and_the_checkpoint_scores_as_logged(
    fit, workers, optimize
):
    result = fit(Normed, table(), table(31, seed=1), workers=workers, optimize=optimize, epochs=1)
    norm, firsts = nn.BatchNorm1d(5), [tensors(table().slice(at, 3)) for at in range(0, 50, 12)]
    for first in firsts:
        norm(first["x"])
    task = rt.load(Normed, result.checkpoint)
    torch.testing.assert_close(
        dict(task.net[0].named_buffers()), dict(norm.named_buffers()), atol=1e-12, rtol=0
    )
    assert task.large.unique().tolist() == [sum(first["id"].sum() for first in firsts)]
    assert result.metrics["valid/loss"] == pytest.approx(
        task.compute_loss(tensors(table(31, 1))).item(), abs=1e-12
    )


def with_nan(data, row):
    x = data["x"].to_pylist()
    x[row][0] = math.nan
    return data.set_column(1, "x", pa.array(x))


@clusters
def test_a_nan_on_one_worker_stops_all_or_is_skipped_by_all(fit, workers, optimize):
    data, task = with_nan(table(72), row=58), partial(Mlp, adamw)
    with pytest.raises(rt.TaskError, match=r"Step 5 has a loss of nan.*on_nonfinite='skip'"):
        fit(task, data, workers=workers, optimize=optimize)
    result = fit(task, data, workers=workers, optimize=optimize, on_nonfinite="skip")
    assert_matches_plain(result, task, plain_loop(task, data, skip=[5, 11]))


def test_a_skipped_step_leaves_the_buffers_finite(fit):
    result = fit(Noisy, with_nan(table(), row=12), workers=2, on_nonfinite="skip")
    assert result.metrics["train/skipped_steps"] == 2
    assert all(value.isfinite().all() for value in weights(Noisy, result.checkpoint).values())


def test_a_long_run_of_skips_ends_the_job(fit):
    with pytest.raises(rt.TaskError, match="100 steps in a row made no update"):
        fit(Mlp, with_nan(table(6), row=0), steps=500, on_nonfinite="skip", checkpoint_every=500)


class Mixed(Mlp):
    def compute_loss(self, batch):
        logits = self.net(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"]), "bits": logits.itemsize * 8}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_float32_weights_and_follows_the_float32_run(fit, precision):
    torch.set_default_dtype(torch.float32)
    result = fit(Mixed, table(48), workers=2, precision=precision)
    skipped = [point["step"] for point in result.history.to_pylist() if point["key"] == "train/skipped_steps"]
    exact = fit(Mixed, table(48), workers=2)
    assert (result.metrics["train/bits"], exact.metrics["train/bits"], skipped) == (16, 32, [])
    torch.testing.assert_close(
        weights(Mixed, result.checkpoint), weights(Mixed, exact.checkpoint), atol=0.02, rtol=0
    )


def test_an_fp16_overflow_halves_the_scale_for_all_workers(fit):
    class Steep(Mlp):
        def compute_loss(self, batch):
            return super().compute_loss(batch) * 50

    torch.set_default_dtype(torch.float32)
    result = fit(partial(Steep, adamw), table(48), workers=2, precision="fp16", epochs=4)
    scales = fit.worker_group.inspect(lambda worker: worker.engine.loss_scaler.loss_scale)
    assert 0 < result.metrics["train/skipped_steps"] < result.steps
    assert scales == [2 ** (16 - result.metrics["train/skipped_steps"])] * 2


@pytest.mark.parametrize("micro_batch_size", [2, 3, 5])
def test_bitwise_runs_are_identical_at_any_worker_count_and_in_either_mode(fit, micro_batch_size):
    torch.set_default_dtype(torch.float32)
    run = partial(fit, Noisy, table(70), table(20, seed=1), batch_size=22, micro_batch_size=micro_batch_size)
    run = partial(run, bitwise=True, shuffle=True, clip_grad_norm=0.5)
    expected = run(workers=0)
    for workers, optimize in [(1, "main"), (2, "sharded"), (3, "main"), (3, "sharded"), (4, "sharded")]:
        assert_same_run(run(workers=workers, optimize=optimize), expected, Noisy, tolerance=0)


def test_bitwise_mode_computes_the_same_gradient_as_a_plain_loop(fit):
    assert_matches_plain(fit(Heads, table(), workers=3, bitwise=True), Heads, plain_loop(Heads, table()))


class Adversaries(rt.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.generator, self.critic = nn.Linear(5, 5), nn.Linear(5, 1)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)

    def critic_loss(self, batch):
        return (
            F.softplus(-self.critic(batch["x"])) + F.softplus(self.critic(self.generator(batch["x"])))
        ).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.critic(self.generator(batch["x"]))).mean()

    def configure_optimizers(self, total_steps):
        return {"critic": sgd(self.critic.parameters()), "generator": adamw(self.generator.parameters())}

    def follow(self):
        for average, current in zip(self.average.parameters(), self.generator.parameters(), strict=True):
            average.lerp_(current.detach(), 0.3)

    def run_step(self, step):
        step.minimize(self.critic_loss, optimizers="critic", name="critic")
        if step.index % 2:
            step.minimize(self.generator_loss, optimizers=["generator"], name="generator")
            with step.full_parameters():
                self.follow()


@clusters
def test_two_optimizers_and_an_average_match_a_plain_loop(fit, workers, optimize):
    task = Adversaries()
    optimizers = task.configure_optimizers(None)
    for index, at in enumerate(range(0, 50, 12)):
        for name in ["critic", "generator"][: 1 + index % 2]:
            task.zero_grad()
            getattr(task, f"{name}_loss")(tensors(table().slice(at, 12))).backward()
            optimizers[name].step()
        if index % 2:
            task.follow()
    result = fit(Adversaries, table(), workers=workers, optimize=optimize, epochs=1)
    torch.testing.assert_close(weights(Adversaries, result.checkpoint), task.state_dict(), atol=1e-9, rtol=0)
    assert (len(curve(result, "train/critic/loss")), len(curve(result, "train/generator/loss"))) == (5, 2)


def test_lazy_modules_take_their_shapes_from_the_data(fit):
    class Lazy(Mlp):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    result = fit(Lazy, table(), workers=3)
    assert weights(Lazy, result.checkpoint)["net.0.weight"].shape == (8, 5)
    assert_same_run(result, fit(Lazy, table(), workers=0), Lazy)


def test_workers_start_alike_even_if_the_constructor_ignores_the_seed(fit):
    class Unseeded(Mlp):
        def __init__(self):
            super().__init__()
            self.net[0].weight.data += np.random.default_rng().normal()

    fit(Unseeded, table(), workers=3, steps=1)
    first, *others = fit.worker_group.inspect(lambda worker: worker.engine.task.net[0].weight.detach())
    assert all(torch.equal(first, other) for other in others)


def test_replicas_that_drift_apart_are_caught_at_the_next_save(fit):
    class Renormed(Mlp):
        def __init__(self):
            super().__init__()
            self.lookup = nn.Embedding(50, 5, max_norm=0.1).requires_grad_(False)

        def validation_step(self, batch):
            return self.lookup(batch["id"]).mean()

    with pytest.raises(rt.TaskError, match=r"copies of lookup\.weight differ"):
        fit(Renormed, table(), table(), workers=2)


def test_bitwise_mode_builds_the_task_on_one_thread_too(fit):
    threads, before = [], torch.get_num_threads()
    torch.set_num_threads(2)
    fit(lambda: (threads.append(torch.get_num_threads()), Mlp())[1], table(), bitwise=True, steps=1)
    assert (threads, torch.get_num_threads()) == ([1], 2)
    torch.set_num_threads(before)
