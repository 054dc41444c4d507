"""`Cluster.balance`, and the naming of slow workers, with real processes on simulated clocks."""

import json
from functools import partial

import pytest
from mlflow import MlflowClient

import raytrainer as rt
from support.blocks import Blocks
from support.plain import assert_matches_plain, assert_same_run, plain_loop
from support.tasks import Mlp, Noisy, table
from support.unequal import UnequalWorkers, timed

ROWS = table(21 * 17 + 10)  # Each epoch has 17 steps of 7 micro-batches, and one of 3.
FINDING = "Rank 2, worker 2 on node 1, holds the others up: it takes 3.0 times as long for a micro-batch."


@pytest.fixture
def workers(pool):
    with UnequalWorkers(pool) as unequal:
        unequal.slow_down(1, 1, 3)
        yield unequal


@pytest.fixture
def train(fit):
    return partial(fit, batch_size=21, micro_batch_size=3, workers=3, snapshots=False)


def counting(workers, counts):
    """A callback that notes each step's shares. In a pool, no worker is busy while a callback runs."""

    def count(event):
        if isinstance(event, rt.events.StepEnded):
            counts[event.step] = workers.take_counts()[:3]

    return count


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_a_bitwise_run_follows_a_slow_worker_and_its_recovery_and_no_bit_changes(
    train, workers, capsys, optimize
):
    def recover(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 16:
            workers.slow_down(1, 1, 1)

    task, counts = timed(Noisy), {}
    run = partial(train, task, ROWS, bitwise=True, optimize=optimize)
    result = run(callbacks=[counting(workers, counts), recover])
    assert (counts[1], counts[16], counts[20], counts[35]) == ([3, 2, 2], [3, 3, 1], [3, 3, 1], [3, 2, 2])
    assert capsys.readouterr().out.count(f"{FINDING} The faster workers now take more") == 1
    assert_same_run(result, run(workers=0), task, tolerance=0)


def test_balancing_without_bitwise_matches_a_plain_loop(train, workers):
    workers.slow_down(5, 1, 1)
    counts = {}
    result = train(timed(Mlp), ROWS, epochs=1, balance=True, callbacks=[counting(workers, counts)])
    assert counts[17] == [1, 3, 3]
    assert_matches_plain(result, Mlp, plain_loop(Mlp, ROWS, batch_size=21, epochs=1))


@pytest.mark.parametrize("settings", [{}, {"bitwise": True, "balance": False}])
def test_an_unbalanced_run_keeps_its_shares_and_names_the_slow_worker_once(train, workers, capsys, settings):
    def slow_further(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 14:
            workers.slow_down(1, 1, 9)

    train(timed(Mlp), ROWS, steps=30, drop_last=True, callbacks=[slow_further], **settings)
    assert workers.take_counts()[:3] == [90, 60, 60]
    printed = capsys.readouterr().out
    assert printed.count("holds the others up") == 1
    assert f"{FINDING} With Cluster(balance=True)" in printed


def test_fully_sharded_workers_keep_their_shares_and_the_slow_one_is_named(train, workers, capsys, caplog):
    """Here the waits for peers lie inside the forward and backward passes."""
    task = partial(timed(Blocks), depth=1)
    train(task, table(9 * 14), batch_size=9, epochs=1, optimize="fully_sharded", balance=True)
    assert workers.take_counts()[:3] == [14, 14, 14]
    assert f"{FINDING} Fully sharded workers run each layer together" in capsys.readouterr().out
    assert "Cluster.balance has no effect" in caplog.text


def test_a_new_group_starts_with_even_shares(train, fit, workers):
    def kill(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 16 and len(fit.worker_group.ranks) == 3:
            fit.worker_group.kill_at_next_call(2)

    task = timed(Noisy)
    run = partial(train, task, ROWS, epochs=1, bitwise=True, checkpoint_every=15)
    result = run(workers=(2, 3), callbacks=[kill])
    assert [each.workers_after for each in result.recoveries] == [2]
    assert_same_run(result, run(workers=0), task, tolerance=0)


def test_mlflow_names_the_slow_worker_and_its_node(train, workers, new_mlflow_database, tmp_path):
    uri = new_mlflow_database(tmp_path / "mlflow.db")
    result = train(timed(Mlp), ROWS, steps=14, track=True, tracking_uri=uri, log_checkpoints="none")
    tags = MlflowClient(uri).get_run(result.run_id).data.tags
    slowest = [{"rank": 2, "name": "worker 2 on node 1", "node": "node 1", "slowdown": 3}]
    assert json.loads(tags["raytrainer.slow_workers.13"]) == {"count": 1, "slowest": slowest}
