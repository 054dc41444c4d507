"""Weights and buffers that stop being finite are never saved, and a run that diverges keeps its last good state."""

import re
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from torch import nn, optim

import raytrainer as rt
from raytrainer._driver.pacing import SnapshotPacer
from support.plain import assert_matches_plain, curve, plain_loop, weights
from support.tasks import Mlp, table


class Overflowing(Mlp):
    """The rows of `step` give one weight a gradient that is finite, and an update that is not."""

    def __init__(self, step):
        super().__init__()
        self.step, self.fragile = step, nn.Parameter(torch.zeros(2))
        self.mask = nn.Parameter(torch.tensor([0, -torch.inf]))

    def compute_loss(self, batch):
        hit = batch["id"][0] // 12 + 1 == self.step
        return super().compute_loss(batch) + (self.fragile * 1e9 * hit).sum() + self.mask.exp().sum()

    def configure_optimizers(self, total_steps):
        groups = [{"params": [*self.net.parameters(), self.mask]}, {"params": [self.fragile], "lr": 1e300}]
        return optim.SGD(groups, lr=0.1, momentum=0.9)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_last_update_that_spoils_a_weight_is_not_saved(fit, workers):
    with pytest.raises(rt.TaskError, match=r"left fragile not finite.*not saved.*on_nonfinite='skip'"):
        fit(partial(Overflowing, 5), table(), epochs=1, workers=workers, checkpoint_every=2, name="run")
    assert [folder.name[:13] for folder in sorted(fit.storage.glob("run/checkpoints/*"))] == [
        "step-00000002",
        "step-00000004",
    ]


@pytest.mark.parametrize(("step", "workers", "snapshots"), [(5, 0, False), (4, 3, False), (4, 2, True)])
def test_with_skip_such_an_update_loses_its_step(fit, monkeypatch, step, workers, snapshots):
    monkeypatch.setattr(SnapshotPacer, "is_due", lambda _: snapshots)
    task = partial(Overflowing, step)
    result = fit(task, table(), epochs=1, workers=workers, checkpoint_every=2, on_nonfinite="skip")
    assert_matches_plain(result, task, plain_loop(task, table(), epochs=1, skip=[step]))
    assert (result.steps, result.metrics["train/skipped_steps"], result.recoveries) == (5, 1, ())


class Normed(Mlp):
    def __init__(self):
        super().__init__()
        self.net.insert(0, nn.BatchNorm1d(5))


def test_batchnorms_variance_that_overflows_is_treated_as_on_nonfinite_says(fit):
    torch.set_default_dtype(torch.float32)
    x = table()["x"].to_pylist()
    x[12][0] = 1e20
    run = partial(fit, Normed, table().set_column(1, "x", pa.array(x)), epochs=1, workers=2)
    with pytest.raises(rt.TaskError, match=r"Step 2 would leave net.0.running_var not finite"):
        run()
    result = run(on_nonfinite="skip")
    assert result.metrics["train/skipped_steps"] == 1
    assert weights(Normed, result.checkpoint)["net.0.running_var"].max() < 10


def test_a_run_that_diverges_keeps_and_names_its_last_checkpoint_from_before_the_skipping(fit):
    class Diverging(Mlp):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def run_step(self, step):
            step.minimize(lambda batch: self.compute_loss(batch) * (self.factor if step.index >= 12 else 1))

    run = partial(fit, train=table(), on_nonfinite="skip", keep_last=1)
    with pytest.raises(rt.TaskError, match="100 steps in a row") as failure:
        run(partial(Diverging, torch.nan), steps=500, name="run")
    named = re.search(r"before the skipping is (\S+)\. ", str(failure.value))[1]
    assert Path(named).name.startswith("step-00000010")
    assert len(list(fit.storage.glob("run/checkpoints/*"))) == 2
    mended = run(partial(Diverging, 1), steps=15, resume_from=named, allow_changes="plan.steps")
    assert curve(mended, "train/loss") == pytest.approx(plain_loop(Mlp, table(), epochs=3).losses)


def test_other_buffers_may_hold_infinities_and_a_new_nan_gets_a_warning(fit, caplog):
    class Masked(Mlp):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", None)
            self.register_buffer("share", torch.zeros(1))

        def compute_loss(self, batch):
            self.mask, self.share = nn.Transformer.generate_square_subsequent_mask(3), self.share / 0
            return super().compute_loss(batch)

    assert fit(Masked, table(), workers=2).steps == 10
    assert caplog.messages == ["The buffer share is no longer finite."]


def test_a_run_whose_every_update_spoils_a_weight_ends_after_three(fit):
    task = partial(Mlp, partial(optim.SGD, lr=torch.inf))
    with pytest.raises(rt.TaskError, match="3 updates in a row left"):
        fit(task, table(), on_nonfinite="skip")
