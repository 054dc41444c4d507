"""Any torchmetrics metric gives, over workers and micro-batches, what one call on the whole split gives."""

import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sklearn
from torchmetrics import classification as cls
from torchmetrics import clustering, nominal, regression, retrieval, segmentation, text, wrappers

import raytrainer as rt
from raytrainer._engine.metrics.results import flatten
from support.plain import interrupted, tensors
from support.tasks import Mlp, table

ROWS = 101


def arguments(batch):
    x, y, ids = batch["x"], batch["y"], batch["id"]
    # Small scores, so that whole micro-batches of these logits lie in [0, 1].
    logits, binary = x[:, :3] / 4 + 0.3, (y > 0).long()
    words = [" ".join(["a", "b", "c", "d", "e"][: 1 + i % 5]) for i in ids.tolist()]
    return {
        "logit": (logits[:, 0], binary),
        "chance": (logits[:, 0].sigmoid(), binary),
        "tasks": ({"a": logits[:, 0], "b": x[:, 0]}, {"a": binary, "b": x[:, 1]}),
        "hard": (ids % 2, binary),
        "classes": (logits, y),
        "labels": (logits, (x[:, 2:] > 1).long()),
        "numbers": (x[:, 0], x[:, 1]),
        "clusters": (ids % 4, y),
        "value": (x[:, 0],),
        "queries": {"preds": x[:, 0].sigmoid(), "target": binary, "indexes": ids % 7},
        "words": (words, ["a b c"] * len(words)),
        "masks": ((x[:, :3] > 0.5).long()[:, :, None, None], (x[:, 2:] > 1).long()[:, :, None, None]),
        "tokens": (logits[:, None], y[:, None]),
    }


class Undeclared(tm.Metric):
    """A user's own, which doesn't say how its states merge."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total


def own_metric(start, merge, update, compute=lambda self: self.state, **attributes):
    """A user's own, with one state and any plain attributes."""
    metric = type("Own", (tm.Metric,), {"update": update, "compute": compute})()
    metric.add_state("state", start, merge)
    vars(metric).update(attributes)
    return metric


def add(self, values):
    self.state = self.state + values.sum()


def add_and_count(self, values):
    add(self, values)
    self.rows += len(values)


def average(self, values):
    self.state = values.mean()


def append(self, values):
    self.state = torch.cat([self.state, values])


def all_metrics():
    return {
        "logit.accuracy": cls.BinaryAccuracy(),
        "logit.auroc": tm.AUROC("binary"),
        "logit.binned": cls.BinaryAUROC(thresholds=20),
        "logit.calibration": cls.BinaryCalibrationError(),
        "logit.collection": tm.MetricCollection(
            [cls.BinaryPrecision(), cls.BinaryRecall(), cls.BinaryF1Score()]
        ),
        "logit.sum": cls.BinaryPrecision() + cls.BinaryRecall(),
        "logit.mixed": tm.MetricCollection([cls.BinaryAccuracy(), regression.MeanSquaredError()]),
        "logit.squashed": wrappers.LambdaInputTransformer(cls.BinaryAccuracy(), transform_pred=torch.sigmoid),
        "tasks.both": wrappers.MultitaskWrapper({"a": cls.BinaryAccuracy(), "b": regression.R2Score()}),
        "chance.accuracy": cls.BinaryAccuracy(),
        "chance.precision": cls.BinaryAveragePrecision(),
        "hard.matthews": cls.BinaryMatthewsCorrCoef(),
        "classes.auroc": tm.AUROC("multiclass", num_classes=3),
        "classes.confusion": cls.MulticlassConfusionMatrix(3),
        "classes.top2": cls.MulticlassAccuracy(3, top_k=2),
        "classes.kappa": cls.MulticlassCohenKappa(3),
        "classes.each": wrappers.ClasswiseWrapper(cls.MulticlassF1Score(3, average=None)),
        "labels.f1": cls.MultilabelF1Score(3),
        "labels.exact": cls.MultilabelExactMatch(3),
        "numbers.pearson": regression.PearsonCorrCoef(),
        "numbers.spearman": regression.SpearmanCorrCoef(),
        "numbers.kendall": regression.KendallRankCorrCoef(),
        "numbers.concordance": regression.ConcordanceCorrCoef(),
        "numbers.r2": regression.R2Score(),
        "numbers.variance": regression.ExplainedVariance(),
        "numbers.rmse": regression.MeanSquaredError(squared=False),
        "numbers.normalized": regression.NormalizedRootMeanSquaredError("std"),
        "numbers.range": regression.NormalizedRootMeanSquaredError("range"),
        "numbers.extremes": wrappers.MinMaxMetric(regression.MeanAbsoluteError()),
        "clusters.information": clustering.MutualInfoScore(),
        "clusters.cramers": nominal.CramersV(4),
        "value.own": Undeclared(),
        "value.counts_in_an_attribute": own_metric(
            torch.tensor(0.0), "sum", add_and_count, lambda self: self.state / self.rows, rows=0
        ),
        "value.starts_above_zero": own_metric(torch.tensor(1.0), "sum", add),
        "value.mean_of_means": own_metric(torch.tensor(0.0), "mean", average),
        "value.joins_tensors": own_metric(torch.zeros(0), "cat", append, lambda self: self.state.median()),
        "masks.learns_its_classes": segmentation.MeanIoU(),
        "value.max": tm.MaxMetric(),
        "value.mean": tm.MeanMetric(),
        "queries.map": retrieval.RetrievalMAP(),
        "words.errors": text.WordErrorRate(),
        "words.distance": text.EditDistance(),
        "tokens.perplexity": text.Perplexity(),
    }


class Measured(Mlp):
    def compute_loss(self, batch):
        given = arguments(batch)
        return {"loss": super().compute_loss(batch)} | {
            name: given[name.partition(".")[0]] for name in self.names
        }

    def configure_metrics(self):
        self.names = list(metrics := all_metrics())
        return metrics


def over_the_whole_split():
    given, values = arguments(tensors(table(ROWS))), {}
    for name, metric in all_metrics().items():
        each = given[name.partition(".")[0]]
        metric.update(**each) if isinstance(each, dict) else metric.update(*each)
        values |= flatten(name, metric.compute())
    return values


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("before", "after", "bitwise"), [(3, 2, False), (1, 4, True)])
def test_metrics_of_every_family_are_exact_through_a_resume(fit, before, after, bitwise):
    settings = {"epochs": 1, "name": "run", "bitwise": bitwise}
    interrupted(fit, 4, Measured, table(ROWS), table(ROWS), workers=before, **settings)
    found = fit(Measured, table(ROWS), table(ROWS), workers=after, **settings).metrics
    expected = over_the_whole_split()
    for split in ("train", "valid"):
        assert {key: found[f"{split}/{key}"] for key in expected} == pytest.approx(expected, abs=1e-5)
    logit, binary = arguments(tensors(table(ROWS)))["logit"]
    assert any(((part >= 0) & (part <= 1)).all() for part in logit.split(3))
    assert found["valid/logit.auroc"] == pytest.approx(sklearn.roc_auc_score(binary, logit))
    assert found["valid/logit.accuracy"] == pytest.approx(sklearn.accuracy_score(binary, logit > 0))


def test_an_attribute_on_which_the_workers_disagree_is_refused(fit):
    def keep_the_largest(self, values):
        self.largest = max(self.largest, values.max().item())

    class Peaking(Mlp):
        def compute_loss(self, batch):
            return {"loss": super().compute_loss(batch), "peak": batch["x"]}

        def configure_metrics(self):
            return {
                "peak": own_metric(torch.tensor(0.0), "sum", keep_the_largest, lambda m: m.largest, largest=0)
            }

    assert fit(Peaking, table(), epochs=1).metrics["train/peak"] == tensors(table())["x"].max()
    with pytest.raises(rt.TaskError, match=r"'peak' keeps largest in a plain attribute.*add_state"):
        fit(Peaking, table(), workers=2)


@pytest.mark.parametrize("rare_ids", [(4, 10), (1, 10)])
def test_an_attribute_that_counts_only_some_batches_is_refused_on_several_workers(fit, rare_ids):
    def count(self, ids):
        self.hits += sum(each in rare_ids for each in ids.tolist())

    class Counting(Mlp):
        def compute_loss(self, batch):
            return {"loss": super().compute_loss(batch), "rare": batch["id"]}

        def configure_metrics(self):
            return {"rare": own_metric(torch.tensor(0.0), "sum", count, lambda m: m.hits, hits=0)}

    assert fit(Counting, table(), epochs=1).metrics["train/rare"] == 2
    with pytest.raises(rt.TaskError, match=r"'rare' keeps hits in a plain attribute"):
        fit(Counting, table(), workers=2)
