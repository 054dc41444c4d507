"""A likely mistake is pointed out, and any advice can be followed."""

import csv
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassF1Score

import raytrainer as rt
from raytrainer._api.arguments import warn_of_idle_workers
from raytrainer._engine.metrics.results import Table
from support.plain import interrupted
from support.tasks import Mlp, table


def test_the_opening_lines_say_which_terms_are_summed(fit, capsys):
    class Logging(Mlp):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def compute_loss(self, batch):
            return {self.name: super().compute_loss(batch), "logit_mean": self.net(batch["x"]).mean()}

    fit(partial(Logging, "train_loss"), table(), workers=2)
    output = capsys.readouterr().out
    assert output.count("Minimizing the sum train_loss + logit_mean.") == 1
    assert output.index("Minimizing") < output.index("epoch 1")
    fit(partial(Logging, "loss"), table())
    assert "Minimizing" not in capsys.readouterr().out


def test_validation_without_a_loss_gets_one_warning_that_lists_its_keys(fit, caplog):
    class Scoring(Mlp):
        def validation_step(self, batch):
            return {"error": self.compute_loss(batch), "rows": 3}

    assert fit(Scoring, table(), table(9)).best_checkpoint is None
    (message,) = caplog.messages
    assert message.endswith("Set Run.monitor and Run.mode. Its keys are: valid/error, valid/rows.")
    assert fit(Scoring, table(), table(9), monitor="valid/error").best_checkpoint


@pytest.mark.parametrize("reason", ["completed", "enough"])
def test_a_finished_run_says_that_nothing_was_trained_and_why(fit, capsys, reason):
    def stop(event):
        return rt.Stop(reason) if isinstance(event, rt.events.EpochEnded) and reason != "completed" else None

    steps = fit(Mlp, table(), name="run", callbacks=[stop]).steps
    assert "Nothing" not in capsys.readouterr().out
    fit(Mlp, table(), name="run")
    output = capsys.readouterr().out
    assert f"Nothing to train: this run ended earlier, at step {steps} ({reason})" in output
    assert "Finished" not in output


def test_a_resume_on_more_workers_gets_advice_that_it_accepts(fit, caplog):
    run = partial(fit, Mlp, table(), name="run", micro_batch_size=None)
    interrupted(run, 3)
    advice = r"Cluster\(workers=1\).*micro_batch_size=6 and Run\(allow_changes=\['plan.micro_batch_size'\]\)"
    with pytest.raises(rt.ConfigError, match=advice):
        run(workers=2)
    interrupted(run, 5, workers=1)
    assert run(workers=2, micro_batch_size=6, allow_changes=["plan.micro_batch_size"]).steps == 10
    warn_of_idle_workers(rt.Plan(batch_size=12, micro_batch_size=6, steps=1), 4, resumes=True)
    assert "Set Cluster(workers=2)" in caplog.text


def test_advice_to_change_the_plan_of_a_run_with_checkpoints_says_how_to_accept_that(fit):
    class Hungry(Mlp):
        def compute_loss(self, batch):
            if len(batch["id"]) > 3 and batch["id"][0] >= 24:
                torch.empty(2**50)
            return super().compute_loss(batch)

    run = partial(fit, Hungry, table(), name="run", micro_batch_size=6)
    with pytest.raises(rt.TaskError, match=r"Lower Plan.micro_batch_size .* more memory.$"):
        run()
    with pytest.raises(rt.TaskError, match=r"allow_changes=\['plan.micro_batch_size'\]"):
        run(checkpoint_every=1)
    assert run(micro_batch_size=3, allow_changes=["plan.micro_batch_size"]).steps == 10


class Confused(Mlp):
    def validation_step(self, batch):
        pairs = batch["id"] * 7 % 100, batch["id"] % 100
        return {"loss": self.compute_loss(batch), "../confusion": pairs, "f1": pairs}

    def configure_metrics(self):
        return {"../confusion": MulticlassConfusionMatrix(100), "f1": MulticlassF1Score(100, average=None)}


def test_a_large_result_is_one_table_and_a_long_one_is_one_line(fit, capsys):
    result = fit(Confused, table(), table(150), name="run", workers=2)
    assert [key for key in result.metrics if "confusion" in key] == []
    assert sum(key.startswith("valid/f1/") for key in result.metrics) == 100
    first, last = sorted(fit.storage.glob("run/tables/*/*"))
    assert (first.name, last.name) == ("step-00000005.csv", "step-00000010.csv")
    expected = confusion_matrix(np.arange(150) % 100, np.arange(150) * 7 % 100)
    np.testing.assert_array_equal(np.loadtxt(last, delimiter=","), expected)
    output = capsys.readouterr().out
    assert (output.count(str(first)), "valid/f1: 100 values" in output, len(output.splitlines()) < 30) == (
        1,
        True,
        True,
    )
    scores = rt.evaluate(Confused, table(150), checkpoint=result.checkpoint, cluster=rt.Cluster(workers=0))
    assert scores["../confusion/1/7"] == expected[1, 7] == 2


def test_a_large_result_that_is_no_matrix_is_one_number_a_line():
    lines = csv.reader(Table([0.5, {"a,b": [1, 2]}]).to_csv().decode().splitlines())
    assert list(lines) == [["key", "value"], ["0", "0.5"], ["1/a,b/0", "1.0"], ["1/a,b/1", "2.0"]]
