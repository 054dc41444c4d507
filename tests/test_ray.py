"""The same results through real Ray: actors, Ray Data, and a cluster with no CPU to spare."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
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
from raytrainer._cluster import catalogs, feeds, ray_internals
from raytrainer._data import opening
from raytrainer._data.formats.columnar import ParquetFile
from raytrainer._driver import recovery
from support.files import WRITERS
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop
from support.pool import split_settings
from support.processes import die_once, is_running, wait_until
from support.tasks import Mlp, Noisy, adamw, table


@pytest.fixture(scope="module", autouse=True)
def users_own_ray():
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def actors():
    found = []
    for process in psutil.Process().children(recursive=True):
        if is_running(process) and process.name().startswith("ray::Worker"):
            found.append(process)
    return found


@pytest.fixture
def fit(tmp_path):
    def fit(make_task, train, valid=None, *, callbacks=(), **settings):
        return rt.fit(
            make_task, train, valid, callbacks=callbacks, **split_settings(tmp_path / "runs", settings)
        )

    yield fit
    wait_until(lambda: not actors(), "the actors to end", seconds=20)
    assert ray.is_initialized()


def test_parquet_files_on_3_sharded_actors_match_a_plain_loop(fit, tmp_path):
    for name, rows in {"a": table(508)[:1], "b": table(508)[1:8], "c": table(508)[8:]}.items():
        pq.write_table(rows, tmp_path / f"{name}.parquet", row_group_size=100)
    task, seen = partial(Mlp, adamw), []
    result = fit(
        task, tmp_path / "*.parquet", workers=3, epochs=1, callbacks=[lambda _: seen.append(len(actors()))]
    )
    assert_matches_plain(result, task, plain_loop(task, table(508), epochs=1))
    assert set(seen) == {3}
    assert rt.load(task, ray.train.Checkpoint(result.checkpoint)).net[0].weight.shape == (16, 5)


def test_an_actors_garbage_collections_skip_its_imports_but_not_its_task(fit):
    class Inspecting(Mlp):
        def compute_loss(self, batch):
            visited = set(map(id, gc.get_objects()))
            imports = {id(torch), id(sys.modules["torch._dynamo"])}
            seen = {"task": float(id(self) in visited), "imports": float(len(imports & visited))}
            return {"loss": super().compute_loss(batch), **seen}

    result = fit(Inspecting, table(), workers=1, steps=1)
    assert (curve(result, "train/task"), curve(result, "train/imports")) == ([1], [0])


def test_stopped_mid_epoch_on_2_sharded_actors_and_resumed_on_3_main_it_matches(fit, tmp_path):
    class Waiting(Noisy):
        """It takes no steps faster than the driver can halt it, until it is told to hurry."""

        def run_step(self, step):
            if step.index >= 3 and not (tmp_path / "hurry").exists():
                threading.Event().wait(0.5)
            super().run_step(step)

    run = partial(fit, Waiting, table(600), table(101, seed=1), shuffle=True)
    stopped = interrupted(run, 3, workers=2, optimize="sharded", name="run")
    assert 3 <= stopped.steps < 50
    (tmp_path / "hurry").touch()
    assert_same_run(run(workers=3, optimize="main", name="run"), run(workers=0), Waiting)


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
    assert fit(Mlp, lazy, steps=3).steps == 3
    names = ("StreamingExecutor", "raytrainer-data")
    wait_until(
        lambda: not any(t.name.startswith(names) for t in threading.enumerate()), "the pipeline to stop"
    )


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


def test_an_exception_on_one_actor_is_shown_once_and_not_retried(fit, tmp_path, capfd):
    class Failing(Mlp):
        def compute_loss(self, batch):
            if 22 in batch["id"]:
                (tmp_path / f"raised in {os.getpid()}").touch()
                raise KeyError("my own bug")
            return super().compute_loss(batch)

    with pytest.raises(
        rt.TaskError, match=r"(?s)^The worker of rank 1, in step 2, raised KeyError.*compute_loss"
    ) as failure:
        fit(Failing, table(), workers=2)
    assert str(failure.value).count("File ") == len(list(tmp_path.glob("raised*"))) == 1
    assert "my own bug" not in "".join(capfd.readouterr())


def test_a_task_that_exits_is_not_taken_for_a_lost_machine(fit):
    with pytest.raises(rt.TaskError, match=r"called sys.exit\(3\)"):
        fit(lambda: sys.exit(3), table(), workers=1)


def test_workers_that_never_come_end_the_wait_with_what_is_missing(fit):
    with pytest.raises(
        rt.ClusterError, match=r"0 of the 1 needed are ready. Each takes 1 CPU, 2 TPU.*0 TPU free"
    ):
        fit(Mlp, table(), workers=1, resources={"TPU": 2}, wait_timeout=0.5)


def test_storage_that_a_node_cannot_see_is_refused_naming_the_node(fit):
    with pytest.raises(rt.ConfigError, match=r"The node 127\.0\.0\.1 can't see .*memory://only-here"):
        fit(Mlp, table(), workers=1, storage="memory://only-here")


def test_a_plain_cluster_has_no_autoscaler_and_no_draining_nodes():
    assert (ray_internals.has_managed_nodes(), ray_internals.draining_nodes()) == (False, set())


def test_a_newer_driver_gets_the_workers_that_the_older_one_holds(fit, tmp_path, monkeypatch):
    """The older driver runs on a thread, so that both use this Ray."""
    monkeypatch.setattr(recovery, "_TAKEOVER_SECONDS", 0)
    run = partial(fit, Mlp, table(), workers=1, resources={"CPU": 2}, name="run", checkpoint_every=10**6)
    training = threading.Event()
    with ThreadPoolExecutor() as threads:
        older = threads.submit(run, steps=10**9, callbacks=[lambda event: training.set()])
        assert training.wait(120)
        assert run(steps=3).steps == 3
        with pytest.raises(rt.CheckpointError, match="A newer driver has taken over"):
            older.result()


def test_files_that_do_not_fit_stream_through_a_reader_that_may_die(fit, tmp_path, monkeypatch):
    def kill_the_reader(event):
        if isinstance(event, rt.events.Validated) and event.epoch == 1:
            (reader,) = [
                p
                for p in psutil.Process().children(recursive=True)
                if is_running(p) and "ray::_Reader" in p.name()
            ]
            reader.kill()

    pq.write_table(table(600), tmp_path / "rows.parquet", row_group_size=70)
    settings = {"shuffle": True, "shuffle_window": 128, "batch_size": 60, "micro_batch_size": 15, "epochs": 3}
    expected = fit(Noisy, table(600), table(600), **settings)
    monkeypatch.setattr(catalogs.RayHost, "room", 0)
    monkeypatch.setattr(opening, "_MOST_PAGE_ROWS", 25)
    monkeypatch.setattr(ParquetFile, "tables", lambda *_: pytest.fail("the driver read rows"))
    file = tmp_path / "rows.parquet"
    assert_same_run(
        fit(Noisy, file, file, workers=2, callbacks=[kill_the_reader], **settings), expected, Noisy
    )


def parquet_that_kills_its_lister(folder, rows, files, fatal, marker):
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

    monkeypatch.setattr(ray_internals, "execute", lambda _: (bundles(), lambda _: None))
    with pytest.raises(rt.DataError, match="An actor that it calls was lost"):
        list(feeds._Execution(ray.data.range(1)))
    assert len(started) == runs


def test_text_files_and_a_torch_data_set_are_read_on_the_cluster(fit, tmp_path):
    class Augmenting(torch.utils.data.Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, index):
            return {"x": torch.randn(5), "y": index % 3}

    WRITERS["jsonl"](table(), tmp_path / "valid.jsonl")
    run = partial(fit, Mlp, Augmenting(), tmp_path / "valid.jsonl", shuffle=True, batch_size=60)
    assert_same_run(run(workers=1), run(), Mlp)
    (tmp_path / "valid.jsonl").write_text('{"x": 1}\n{"x"')
    with pytest.raises(rt.DataError, match=r"^\S*valid\.jsonl, line 2: "):
        run(workers=1)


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


def test_a_signal_during_a_wait_inside_ray_is_an_interruption(fit, tmp_path):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            (tmp_path / "signalled").touch(exist_ok=False)
            os.kill(driver, signal.SIGINT)
            wait_until((tmp_path / "over").exists, "the test to end")
            raise LookupError

    driver = os.getpid()
    try:
        with pytest.raises(rt.Interrupted, match="by SIGINT at step 0"):
            fit(Mlp, Slow(), workers=1)
    finally:
        (tmp_path / "over").touch()
