"""Training on Ray Data pipelines: their order, their errors and their end."""

import json
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import ray.data
import ray.train
import torch
from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem

import raytrainer as rt
from raytrainer._ray import internals
from raytrainer._ray.data import feeds
from support.batches import Recording
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.processes import die_once, wait_until
from support.tasks import Mlp, table


def test_a_lazy_pipeline_runs_each_epoch_beside_actors_that_would_hold_every_cpu(fit):
    def double(columns):
        return {**columns, "x": 2 * np.stack(columns["x"])}

    def is_kept(row):
        return row["id"] == 0 or row["id"] > 60

    rows = table(200)
    parts = [rows[:1], rows[1:8], rows[8:]]
    lazy = ray.data.from_arrow(parts).filter(is_kept).map_batches(double, batch_size=None)
    same = rows.take([0, *range(61, 200)])
    same = same.set_column(1, "x", [list(2 * np.stack(same["x"].to_numpy()))])
    result = fit(Mlp, lazy, lazy, workers=2, optimize="main", shuffle=True)
    assert_same_run(result, fit(Mlp, same, same, shuffle=True), Mlp)
    assert not ray.data.DataContext.get_current().execution_options.preserve_order
    assert not lazy.context.execution_options.preserve_order


def test_a_materialized_data_set_on_one_actor_matches_a_plain_loop(fit):
    dataset = ray.data.from_pandas([table()[:20].to_pandas(), table()[20:].to_pandas()]).materialize()
    assert_matches_plain(fit(Mlp, dataset, workers=None), Mlp, plain_loop(Mlp, table()))


def test_a_stream_longer_than_its_window_has_one_order_however_it_is_cut(fit):
    class Summing(Mlp):
        def compute_loss(self, batch):
            return {"loss": self.net[0].bias.sum(), "id": batch["id"].double().mean()}

    def means(blocks):
        return curve(fit(Summing, ray.data.range(300, override_num_blocks=blocks), **settings), "train/id")

    settings = {"shuffle": True, "shuffle_window": 40, "steps": 60}
    first = means(blocks=2)
    assert first == means(blocks=13)
    assert np.mean(first[:25]) == np.mean(first[25:50]) == pytest.approx(149.5)
    assert first[:25] != first[25:50]

    settings["name"] = "resumed"
    interrupted(fit, 41, Summing, ray.data.range(300), **settings)
    assert means(blocks=7) == first


def test_an_endless_pipeline_is_stopped_when_the_plan_ends(fit):
    lazy = ray.data.range(10**7, override_num_blocks=1000).map_batches(
        lambda columns: {"x": np.ones((len(columns["id"]), 5)), "y": columns["id"] % 3}
    )
    names, seen = ("StreamingExecutor", "raytrainer-data"), set()

    def running():
        return {name for name in names for thread in threading.enumerate() if thread.name.startswith(name)}

    assert fit(Mlp, lazy, steps=3, callbacks=[lambda _: seen.update(running())]).steps == 3
    assert seen == set(names)
    wait_until(lambda: not running(), "the pipeline to stop")


def test_an_error_in_the_users_map_is_reported_once_as_theirs(fit, capfd):
    def my_map(columns):
        raise ValueError("my own bug")

    with pytest.raises(rt.DataError, match=r"(?s)in my_map.*ValueError: my own bug") as failure:
        fit(Mlp, ray.data.range(10).map_batches(my_map))
    assert str(failure.value).count("ValueError: my own bug") == 1
    assert "site-packages" not in str(failure.value)
    assert "my own bug" not in "".join(capfd.readouterr())


def test_an_empty_pipeline_and_an_unknown_length_are_explained(fit):
    with pytest.raises(rt.DataError, match="The training data has no rows"):
        fit(Mlp, ray.data.range(10).filter(lambda row: False))
    with pytest.raises(rt.TaskError, match=r"total_steps is None.*Set Plan\.steps"):
        fit(partial(Mlp, schedule=lambda optimizer, steps: steps // 10), ray.data.range(10))


def parquet_that_kills_its_lister(folder, rows, files, fatal, marker):
    if ray.__version__.startswith("2.57."):
        pytest.skip("this Ray lists Parquet files without an actor")

    class Fatal(FSSpecHandler):
        def open_input_file(self, path):
            if psutil.Process().name().startswith("ray::Footer") and path.endswith(f"{fatal:02}.parquet"):
                die_once(marker)
            return super().open_input_file(path)

    folder.mkdir()
    marker.touch()
    each = len(rows) // files
    for number in range(files):
        pq.write_table(rows.slice(number * each, each), folder / f"{number:02}.parquet")
    return ray.data.read_parquet(str(folder), filesystem=PyFileSystem(Fatal(LocalFileSystem())))


def test_training_outlives_an_actor_that_ray_data_started_for_it(fit, tmp_path):
    lazy = parquet_that_kills_its_lister(tmp_path / "rows", table(), 1, 0, tmp_path / "doomed")
    assert_same_run(fit(Mlp, lazy, epochs=1), fit(Mlp, table(), epochs=1), Mlp)
    assert not (tmp_path / "doomed").exists()


@pytest.mark.parametrize("read", [feeds._Execution.whole, list])
def test_a_listing_that_dies_at_a_late_file_repeats_no_rows(tmp_path, read):
    rows = pa.table({"id": range(600)})
    lazy = parquet_that_kills_its_lister(tmp_path / "rows", rows, 60, 55, tmp_path / "doomed")
    blocks = read(feeds._Execution(lazy))
    assert sorted(id for block in blocks for id in block.load()["id"].to_pylist()) == list(range(600))
    assert not (tmp_path / "doomed").exists()


@pytest.mark.parametrize(("blocks_before", "runs"), [(0, 1 + feeds._RESTARTS), (1, 1)])
def test_a_stream_starts_over_only_before_its_first_block_and_not_for_ever(monkeypatch, blocks_before, runs):
    started = []

    @ray.remote(num_cpus=0)
    def call_a_lost_actor():
        raise ray.exceptions.ActorDiedError

    def bundles():
        started.append(True)
        yield from list(ray.data.from_arrow(table()).iter_internal_ref_bundles())[:blocks_before]
        ray.get(call_a_lost_actor.remote())

    monkeypatch.setattr(internals, "execute", lambda _: (bundles(), lambda _: None))
    with pytest.raises(rt.DataError, match="An actor that it calls was lost"):
        list(feeds._Execution(ray.data.range(1)))
    assert len(started) == runs


@pytest.mark.parametrize("steady_rows", [0, 400], ids=["from its start", "only further in"])
def test_a_pipeline_that_does_not_repeat_is_caught_on_resume(fit, steady_rows):
    def unseeded(columns):
        ids = columns["id"]
        noise = np.random.default_rng().random(len(ids)) * (ids >= steady_rows)
        return {"x": np.outer(noise, np.ones(5)), "y": ids % 3}

    run = partial(
        fit, Mlp, ray.data.range(900).map_batches(unseeded), batch_size=100, micro_batch_size=100, name="run"
    )
    interrupted(run, 6)
    with pytest.raises(
        rt.Error, match=r"(?s)(leading rows|other rows at row 600).*Seed all randomness.*allow_changes"
    ):
        run()
    assert run(allow_changes=["data"]).steps == 18


def test_what_the_driver_raises_while_it_waits_for_data_is_not_blamed_on_the_pipeline():
    def idle():
        raise LookupError("the driver's own")

    with pytest.raises(LookupError):
        feeds.run_remotely([partial(time.sleep, 5)], idle)
    with pytest.raises(rt.DataError, match="ZeroDivisionError"):
        feeds.run_remotely([lambda: 1 / 0], lambda: None)


@pytest.mark.parametrize("moment", ["a remote call", "the pipeline's start", "the first block", "a stream"])
def test_a_wait_that_is_given_up_leaves_no_thread_inside_ray(tmp_path, moment):
    """It would write to freed memory once Ray has shut down."""

    def endless(*_):
        (tmp_path / "running").touch()
        wait_until((tmp_path / "over").exists, "the test to end")

    def idle():
        if moment == "the pipeline's start" or (tmp_path / "running").exists():
            raise LookupError

    def is_inside_ray(frame):
        return any("/ray/" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))

    def stream(idle):
        with ExitStack() as stack:
            feeds.open_dataset(lazy, rt.Plan(batch_size=1, epochs=1), idle, stack).head(idle)

    lazy = ray.data.range(1).map_batches(endless)
    waits = {"a remote call": partial(feeds.run_remotely, [endless]), "a stream": stream}
    wait = waits.get(moment, partial(feeds.blocks_of, lazy))
    with pytest.raises(LookupError):
        wait(idle)
    try:
        assert not any(thread.name.startswith("StreamingExecutor") for thread in threading.enumerate())
        ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("raytrainer")]
        wait_until(
            lambda: (
                not any(is_inside_ray(frame) for id, frame in sys._current_frames().items() if id in ours)
            ),
            "our threads to return",
            seconds=10,
        )
    finally:
        (tmp_path / "over").touch()


class Describing(Recording):
    """It predicts what it was given, as text."""

    def predict_step(self, batch):
        return {"given": [str(row) for row in batch["x"]]}


def predicted(data, result, **options):
    return rt.predict(
        Describing, data, checkpoint=result.checkpoint, cluster=rt.Cluster(workers=1), **options
    )


def test_json_values_cross_the_cluster_as_they_are_written(fit, tmp_path):
    deep = json.loads("[" * 100 + "1" + "]" * 100)
    rows = [{"x": value, "deep": deep} for value in ("text", [{"a": 1}, {"b": 0.5}])]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    result = fit(Describing, file, file, steps=1, workers=1)
    found = predicted(file, result, keep_columns=["x"]).take_all()
    assert found == [{"x": row["x"], "given": str(row["x"])} for row in rows]


def test_nested_tensors_cross_the_cluster_and_predictions_get_the_training_datas_types(fit, caplog):
    items = [{"x": {"boxes": torch.ones(n // 9, 4).int()}, "at": torch.tensor([n])} for n in range(10)]
    result = fit(Describing, pa.table({"x": [0.5, 1.5]}), items, steps=1)
    found = predicted(items, result, keep_columns=["at"]).take_all()
    assert found == [{"at": [n], "given": str(item["x"])} for n, item in enumerate(items)]
    predict = partial(rt.predict, Describing, checkpoint=result.checkpoint, cluster=rt.Cluster(workers=0))
    assert predict(pa.table({"x": [1]})).take_all() == [{"given": "tensor(1.)"}]
    assert predict(pa.table({"x": ["one"]})).take_all() == [{"given": "one"}]
    assert "'x' holds text in the prediction data, but float64" in caplog.text


def test_a_ray_data_set_sets_and_follows_the_types_of_other_splits(fit):
    floats, whole = (ray.data.from_arrow(pa.table({"x": values})) for values in ([0.5, 1.5], [1, 2]))
    Recording.seen.clear()
    fit(Recording, floats.map_batches(lambda rows: rows), whole, steps=1)
    assert [batch["x"].dtype for batch in Recording.seen] == [torch.float64] * 2
