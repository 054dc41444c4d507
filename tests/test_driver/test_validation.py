"""Each validation row counts once, and what follows validation acts at the same step on any cluster."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from torch.optim.lr_scheduler import ReduceLROnPlateau

import raytrainer as rt
from support.plain import assert_same_run, curve, interrupted, tensors, weights
from support.tasks import Mlp, table


class Scored(Mlp):
    def compute_loss(self, batch):
        logits, y = self.net(batch["x"]), batch["y"]
        return {
            "loss": F.cross_entropy(logits, y),
            "mean_id": batch["id"].double().mean(),
            "accuracy": (logits, y),
            "auroc": {"preds": logits.softmax(1)[:, 0], "target": (y == 0).long()},
            "pearson": (logits[:, 0], batch["x"][:, 0]),
            "ids": batch["id"],
            "per_class": (logits, y),
        }

    def configure_metrics(self):
        kinds = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall}
        return {
            "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
            "auroc": torchmetrics.AUROC("binary"),
            "pearson": torchmetrics.PearsonCorrCoef(),
            "ids": torchmetrics.SumMetric(),
            "per_class": torchmetrics.MetricCollection(
                {name: kind("multiclass", num_classes=3, average=None) for name, kind in kinds.items()}
            ),
        }


@pytest.mark.parametrize(("workers", "micro_batch_size"), [(0, 3), (2, 3), (3, 7), (4, 60)])
def test_101_rows_count_once_and_score_as_in_scikit_learn(fit, workers, micro_batch_size):
    valid = table(101, seed=1)
    result = fit(Scored, table(), valid, workers=workers, batch_size=60, micro_batch_size=micro_batch_size)
    rows = tensors(valid)
    logits, y = rt.load(Scored, result.checkpoint).net(rows["x"]).detach(), rows["y"]
    expected = {
        "valid/loss": metrics.log_loss(y, logits.softmax(1)),
        "valid/mean_id": 50,
        "valid/ids": 5050,
        "valid/accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "valid/auroc": metrics.roc_auc_score(y == 0, logits.softmax(1)[:, 0]),
        "valid/pearson": torch.corrcoef(torch.stack([logits[:, 0], rows["x"][:, 0]]))[0, 1].item(),
        "valid/per_class/f1/2": metrics.f1_score(y, logits.argmax(1), average=None)[2],
        "valid/per_class/recall/0": metrics.recall_score(y, logits.argmax(1), average=None)[0],
    }
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_an_epochs_training_metrics_count_each_row_once_across_resumes(fit):
    run = partial(fit, Scored, table(), name="run", shuffle=True)
    interrupted(run, 2, workers=4)
    interrupted(run, 3, workers=2)
    result = run(workers=3)
    assert curve(result, "train/ids") == [sum(range(50))] * 2
    assert curve(result, "train/mean_id_epoch") == pytest.approx([24.5] * 2)


def test_a_logged_value_is_the_mean_over_the_rows_since_the_last(fit):
    result = fit(Scored, table(), log_every=3, epochs=1)
    assert curve(result, "train/mean_id") == pytest.approx([17.5, 42.5])


def test_named_sets_are_scored_apart_and_the_last_step_is_always_validated(fit):
    sets = {"small": table(5), "large": table(41)}
    result = fit(Scored, table(), sets, workers=2, steps=7, validate_every=3, monitor="valid/large/loss")
    steps = [point["step"] for point in result.history.to_pylist() if point["key"] == "valid/small/mean_id"]
    assert steps == [3, 6, 7]
    assert [result.metrics[f"valid/{name}/mean_id"] for name in sets] == pytest.approx([2, 20])


class Scripted(Mlp):
    """Its validation score follows a script, one value for each step."""

    def __init__(self, scores, **options):
        super().__init__(**options)
        self.scores = scores
        self.register_buffer("steps", torch.tensor(0))

    def run_step(self, step):
        super().run_step(step)
        self.steps += 1

    def validation_step(self, batch):
        return {"score": self.scores[self.steps - 1]}


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 3)])
def test_the_best_checkpoint_outlives_the_last_two(fit, mode, best):
    task = partial(Scripted, [float("nan"), 1, 9, 1, 9, *[5] * 15])
    run = partial(fit, task, table(), table(3), steps=20, validate_every=1, checkpoint_every=1)
    result = run(monitor="valid/score", mode=mode, name="run", workers=2)
    assert weights(task, result.best_checkpoint)["steps"] == best
    kept = sorted((fit.storage / "run" / "checkpoints").iterdir())
    assert [int(weights(task, folder)["steps"]) for folder in kept] == [best, 19, 20]


@pytest.mark.parametrize("workers", [0, 4])
def test_a_plateau_drops_the_rate_at_the_same_validation_across_a_resume(fit, workers):
    task = partial(
        Scripted, [1.0] * 8, schedule=lambda optimizer, _: ReduceLROnPlateau(optimizer, patience=2)
    )
    run = partial(fit, task, table(), table(3), steps=8, validate_every=1, monitor="valid/score", name="run")
    interrupted(run, 3, workers=2)
    assert curve(run(workers=workers), "train/lr") == pytest.approx([0.1] * 4 + [0.01] * 3 + [0.001])


def test_early_stopping_interrupted_after_two_bad_validations_stops_after_one_more(fit):
    task = partial(Scripted, [5, 4, 6, 6, 6, 1, 1, 1])
    run = partial(fit, task, table(), table(3), steps=8, validate_every=1, name="run")
    interrupted(run, 4, callbacks=[rt.EarlyStopping("valid/score", patience=3)])
    for _ in range(2):  # the second time it is a finished run
        result = run(callbacks=[rt.EarlyStopping("valid/score", patience=3)])
        assert (result.steps, result.reason) == (
            5,
            "early stopping: valid/score did not improve in 3 validations",
        )


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 8), ({"min_delta": 0.5}, 3), ({"mode": "max"}, 3), ({"mode": "max", "warmup": 4}, 6)],
)
def test_early_stopping_heeds_its_options(fit, options, steps):
    task = partial(Scripted, [5 - step / 10 for step in range(8)])
    stopper = rt.EarlyStopping("valid/score", patience=2, **options)
    assert fit(task, table(), table(3), steps=8, validate_every=1, callbacks=[stopper]).steps == steps


@pytest.mark.parametrize(
    "watcher", [{"monitor": "valid/acc"}, {"callbacks": [rt.EarlyStopping("valid/acc")]}]
)
def test_a_monitored_name_that_does_not_exist_lists_those_that_do(fit, watcher):
    with pytest.raises(rt.ConfigError, match=r"'valid/acc'.*valid/loss, valid/mean_id, valid/accuracy"):
        fit(Scored, table(), table(9), **watcher)


def test_a_clock_may_not_steer_training(fit):
    task = partial(Mlp, schedule=lambda optimizer, _: ReduceLROnPlateau(optimizer))
    with pytest.raises(rt.ConfigError, match="Count in steps or epochs"):
        fit(task, table(), table(3), validate_every="5m")


def test_a_subclass_of_the_plateau_scheduler_follows_validation_too(fit):
    class Mine(ReduceLROnPlateau):
        pass

    task = partial(Scripted, [1.0] * 3, schedule=lambda optimizer, _: Mine(optimizer, patience=0))
    result = fit(task, table(), table(3), steps=3, validate_every=1, monitor="valid/score")
    assert curve(result, "train/lr") == pytest.approx([0.1, 0.1, 0.01])


def test_in_bitwise_mode_metrics_that_add_floats_are_identical_too(fit):
    class Regressed(Scored):
        def compute_loss(self, batch):
            return super().compute_loss(batch) | {"mse": (self.net(batch["x"])[:, 0], batch["x"][:, 1])}

        def configure_metrics(self):
            return super().configure_metrics() | {"mse": torchmetrics.MeanSquaredError()}

    torch.set_default_dtype(torch.float32)
    run = partial(fit, Regressed, table(100), table(101, seed=1), bitwise=True)
    interrupted(run, 4, workers=3, name="run")
    assert_same_run(run(workers=4, name="run"), run(workers=0), Regressed, tolerance=0)


def test_modes_that_contradict_each_other_are_refused_and_unlikely_ones_warned_of(fit, caplog):
    run = partial(fit, train=table(), valid=table(9), monitor="valid/accuracy", steps=1)
    with pytest.raises(
        rt.ConfigError, match="ReduceLROnPlateau has mode='min', but it is fed valid/accuracy"
    ):
        run(partial(Scored, schedule=lambda optimizer, _: ReduceLROnPlateau(optimizer)), mode="max")
    with pytest.raises(rt.ConfigError, match="EarlyStopping has mode='min' for valid/accuracy"):
        run(Scored, mode="max", callbacks=[rt.EarlyStopping("valid/accuracy")])
    run(Scored)
    assert caplog.messages == ["valid/accuracy is watched with mode='min', but its name suggests mode='max'."]
