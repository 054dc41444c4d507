"""The same results through real Ray actors, on a cluster with no CPU to spare."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow.parquet as pq
import pytest
import ray
import ray.data
import ray.train
import torch

import raytrainer as rt
from raytrainer._data import opening
from raytrainer._data.formats.parquet import ParquetFile
from raytrainer._driver import restorer
from raytrainer._ray import internals
from raytrainer._ray.data import readers
from support.files import WRITERS
from support.fork_server import ray_processes
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop
from support.processes import wait_until
from support.tasks import Mlp, Noisy, adamw, table


def test_parquet_files_on_3_sharded_actors_match_a_plain_loop(fit, tmp_path):
    for name, rows in {"a": table(508)[:1], "b": table(508)[1:8], "c": table(508)[8:]}.items():
        pq.write_table(rows, tmp_path / f"{name}.parquet", row_group_size=100)
    task, seen = partial(Mlp, adamw), []
    count_actors = [lambda _: seen.append(len(ray_processes("Worker")))]
    result = fit(task, tmp_path / "*.parquet", workers=3, epochs=1, callbacks=count_actors)
    assert_matches_plain(result, task, plain_loop(task, table(508), epochs=1))
    assert set(seen) == {3}
    assert rt.load(task, ray.train.Checkpoint(result.checkpoint)).net[0].weight.shape == (16, 5)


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
    assert (internals.has_managed_nodes(), internals.draining_nodes()) == (False, set())


def test_a_newer_driver_gets_the_workers_that_the_older_one_holds(fit, tmp_path, monkeypatch):
    """The older driver runs on a thread, so that both use this Ray."""
    monkeypatch.setattr(restorer, "_TAKEOVER_SECONDS", 0)
    run = partial(fit, Mlp, table(), workers=1, resources={"CPU": 2}, name="run", checkpoint_every=10**6)
    training = threading.Event()
    with ThreadPoolExecutor() as threads:
        older = threads.submit(run, steps=10**9, callbacks=[lambda event: training.set()])
        assert training.wait(120)
        assert run(steps=3).steps == 3
        with pytest.raises(rt.CheckpointError, match="A newer driver has taken over"):
            older.result()


def test_files_that_do_not_fit_stream_through_a_reader_that_may_die(fit, tmp_path, monkeypatch):
    killed = []

    def kill_the_reader(event):
        if isinstance(event, rt.events.Validated) and event.epoch == 1:
            (reader,) = ray_processes("_Reader")
            reader.kill()
            killed.append(reader)

    pq.write_table(table(600), tmp_path / "rows.parquet", row_group_size=70)
    settings = {"shuffle": True, "shuffle_window": 128, "batch_size": 60, "micro_batch_size": 15, "epochs": 3}
    expected = fit(Noisy, table(600), table(600), **settings)
    monkeypatch.setattr(readers.RayHost, "max_loaded_bytes", 0)
    monkeypatch.setattr(opening, "_MAX_PAGE_ROWS", 25)
    monkeypatch.setattr(ParquetFile, "tables", lambda *_: pytest.fail("the driver read rows"))
    file = tmp_path / "rows.parquet"
    assert_same_run(
        fit(Noisy, file, file, workers=2, callbacks=[kill_the_reader], **settings), expected, Noisy
    )
    assert killed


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
