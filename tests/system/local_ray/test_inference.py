"""`evaluate` and `predict` give what the loaded task gives, on any number of workers."""

import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import ray.data
import ray.train
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score

import raytrainer as rt
from raytrainer._checkpoint.part_files import PartFiles
from raytrainer._core.storage import Location
from raytrainer._core.tensorfile import header_of
from support.plain import tensors
from support.pool import split_settings
from support.tasks import Mlp, Noisy, table

HERE = rt.Cluster(workers=0, device="cpu")


class Sampling(Noisy):
    """It has no optimizer, and its outputs show the micro-batch's size and random numbers."""

    def configure_optimizers(self, total_steps):
        raise AssertionError("an optimizer was built")

    def predict_step(self, batch):
        rows = len(batch["x"])
        return {
            "logits": self.net(batch["x"]),
            "size": [rows] * rows,
            "noise": torch.rand(rows, 2, 2),
            "word": [f"row {number}" for number in batch["id"].tolist()],
        }


@pytest.fixture
def trained(tmp_path):
    return rt.fit(Noisy, table(), table(101, seed=1), **split_settings(tmp_path / "runs", {}))


def logits_of(result, rows):
    return rt.load(Noisy, result.checkpoint).net(tensors(rows)["x"]).detach()


@pytest.mark.parametrize("cluster", [HERE, ray.train.ScalingConfig(num_workers=3)], ids=["here", "3 workers"])
def test_evaluate_gives_scikit_learns_scores_and_the_runs_own(trained, cluster, tmp_path):
    pq.write_table(rows := table(101, seed=1), tmp_path / "rows.parquet")
    checkpoint = ray.train.Checkpoint(trained.checkpoint)
    scores = rt.evaluate(Sampling, tmp_path / "rows.parquet", checkpoint=checkpoint, cluster=cluster)
    logits, labels = logits_of(trained, rows), tensors(rows)["y"]
    expected = {
        "loss": F.cross_entropy(logits, labels).item(),
        "accuracy": accuracy_score(labels, logits.argmax(1)),
    }
    assert scores == pytest.approx(expected)
    assert scores == pytest.approx({key: trained.metrics[f"valid/{key}"] for key in scores}, abs=1e-12)


def test_evaluate_outlives_a_killed_worker_and_one_that_has_no_rows(trained, tmp_path):
    class Dying(Sampling):
        def compute_loss(self, batch):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().compute_loss(batch)

    evaluate = partial(rt.evaluate, data=table(2), checkpoint=trained.checkpoint)
    assert evaluate(Dying, cluster=rt.Cluster(workers=2)) == evaluate(Sampling, cluster=HERE)
    assert (tmp_path / "died").exists()


def fully_sharded(workers):
    return rt.Cluster(workers=workers, device="cpu", optimize="fully_sharded")


def test_fully_sharded_workers_read_the_weights_and_the_driver_reads_only_headers(trained, monkeypatch):
    evaluate = partial(rt.evaluate, Sampling, table(101, seed=1))
    expected, starts, read = evaluate(checkpoint=trained.checkpoint, cluster=HERE), set(), PartFiles.read

    def noting(files, extents):
        starts.update(extent.start for extent in extents)
        return read(files, extents)

    monkeypatch.setattr(PartFiles, "read", noting)
    scores = evaluate(checkpoint=ray.train.Checkpoint(trained.checkpoint), cluster=fully_sharded(2))
    assert scores == pytest.approx(expected, abs=1e-12)
    assert starts == {0}
    assert evaluate(checkpoint=trained.checkpoint, cluster=fully_sharded(0)) == expected


def test_fully_sharded_workers_read_what_the_driver_has_downloaded(
    tmp_path, new_mlflow_database, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", new_mlflow_database(tmp_path / "mlflow.db"))
    result = rt.fit(Noisy, table(), **split_settings(tmp_path / "runs", {"track": True}))
    evaluate = partial(rt.evaluate, Sampling, table(20), checkpoint=f"runs:/{result.run_id}")
    assert evaluate(cluster=fully_sharded(2)) == pytest.approx(evaluate(cluster=HERE), abs=1e-12)


def test_only_fully_sharded_workers_need_to_reach_the_checkpoint(trained):
    only_here = Location.parse("memory://only-in-the-driver/checkpoint")
    for file in Path(trained.checkpoint).iterdir():
        (only_here / file.name).write(file.read_bytes())
    evaluate = partial(rt.evaluate, Sampling, table(20), checkpoint=str(only_here))
    assert evaluate(cluster=rt.Cluster(workers=1)) == pytest.approx(evaluate(cluster=HERE))
    with pytest.raises(rt.ConfigError, match=r"can't reach the checkpoint memory://.* mounted on every node"):
        evaluate(cluster=fully_sharded(2))


def test_fully_sharded_workers_report_damage_with_its_remedy(trained):
    part = Path(trained.checkpoint, "part-00000.safetensors")
    header = header_of(content := part.read_bytes())
    part.write_bytes(header.ljust(len(content), b"!"))
    with pytest.raises(rt.CheckpointError, match=r"fails its checksum\. Use another one"):
        rt.evaluate(Sampling, table(20), checkpoint=trained.checkpoint, cluster=fully_sharded(2))


def test_unset_arguments_come_from_the_checkpoint(tmp_path):
    class Telling(Mlp):
        def validation_step(self, batch):
            return {"rows": len(batch["x"]), "bits": 8 * self.net(batch["x"]).itemsize}

    torch.set_default_dtype(torch.float32)
    result = rt.fit(Mlp, table(), **split_settings(tmp_path, {"precision": "bf16", "micro_batch_size": 4}))
    evaluate = partial(rt.evaluate, Telling, table(48), checkpoint=result.checkpoint, cluster=HERE)
    assert evaluate() == {"rows": 4, "bits": 16}
    assert evaluate(micro_batch_size=16, precision="fp32") == {"rows": 16, "bits": 32}


def test_predictions_keep_the_order_and_do_not_depend_on_blocks_or_workers(trained, tmp_path):
    rows = table(500)
    predict = partial(rt.predict, Sampling, checkpoint=trained.checkpoint, keep_columns=["id"])
    here = predict(rows, cluster=HERE).take_all()
    assert [row["id"] for row in here] == list(range(500))
    np.testing.assert_allclose([row["logits"] for row in here], logits_of(trained, rows), atol=1e-12)
    assert (list(here[7]), here[7]["word"]) == (["id", "logits", "size", "noise", "word"], "row 7")
    assert [row["size"] for row in here] == [3] * 498 + [2] * 2
    assert len({row["noise"][1][1] for row in here}) == 500

    uneven = ray.data.from_arrow([rows[:1], rows[1:8], rows[8:8], rows[8:300], rows[300:]])
    assert (
        predict(
            uneven.map_batches(lambda t: t, batch_format="pyarrow"), cluster=rt.Cluster(workers=2)
        ).take_all()
        == here
    )
    pq.write_table(rows, tmp_path / "rows.parquet")
    assert predict(tmp_path / "rows.parquet").take_all() == here
    assert not ray.data.DataContext.get_current().execution_options.preserve_order


def test_predict_is_lazy_and_an_error_in_it_is_the_users(trained):
    class Failing(Noisy):
        def predict_step(self, batch):
            return batch["missing"]

    lazy = rt.predict(Failing, table(), checkpoint=trained.checkpoint)
    with pytest.raises(Exception, match=r"(?s)The task, predicting, raised KeyError.*only these: \['id'"):
        lazy.take_all()


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda x: {"mean": x.mean()}, r"the shape \(\) as 'mean' for 3 rows"),
        (lambda x: {"few": x[:1]}, r"the shape \(1, 5\) as 'few' for 3 rows"),
        (lambda x: None, "a NoneType as 'prediction'"),
        (lambda x: {"id": x}, "which keep_columns names too"),
        (lambda x: {"things": [object()] * len(x)}, "'things' can't become a column"),
    ],
)
def test_outputs_that_are_no_columns_are_refused(trained, returned, message):
    class Odd(Noisy):
        def predict_step(self, batch):
            return returned(batch["x"])

    with pytest.raises(rt.TaskError, match=message):
        rt.predict(Odd, table(), checkpoint=trained.checkpoint, cluster=HERE, keep_columns="id")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"make_task": Noisy}, rt.TaskError, "Noisy can't predict. Define predict_step"),
        ({"keep_columns": ["name"]}, rt.DataError, r"names \['name'\], but the data has only these"),
        ({"micro_batch_size": 0}, rt.ConfigError, "^micro_batch_size is 0"),
        ({"precision": "half"}, rt.ConfigError, "^precision is 'half'"),
        ({"checkpoint": None}, rt.CheckpointError, "checkpoint is None"),
        ({"make_task": Mlp, "cluster": HERE}, rt.CheckpointError, "does not fit Mlp"),
        ({"cluster": 2}, rt.ConfigError, "Pass a raytrainer.Cluster or a ray.train.ScalingConfig"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(trained, change, error, message):
    with pytest.raises(error, match=message):
        rt.predict(**{"make_task": Sampling, "data": table(), "checkpoint": trained.checkpoint, **change})


def test_predictions_can_be_scored_by_workers_that_would_hold_every_cpu(trained):
    lazy = rt.predict(Sampling, table(), checkpoint=trained.checkpoint, keep_columns=["x", "y"])
    evaluate = partial(rt.evaluate, Sampling, checkpoint=trained.checkpoint)
    assert evaluate(lazy, cluster=rt.Cluster(workers=2)) == pytest.approx(evaluate(table(), cluster=HERE))


def test_predictions_may_ask_for_a_gpu_and_say_that_they_wait_for_one(trained, caplog):
    lazy = rt.predict(Sampling, table(), checkpoint=trained.checkpoint, cluster=rt.Cluster(device="cuda"))
    assert isinstance(lazy, ray.data.Dataset)
    assert "The cluster has no GPU yet" in caplog.text
