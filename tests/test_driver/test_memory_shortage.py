"""Groups that can't hold the model, and the advice when memory runs out."""

import re
import sys
from functools import partial

import pytest
import torch
import tyro
from torch import nn

import raytrainer as rt
from raytrainer._core import memory_advice
from raytrainer._core.memory_advice import MemorySettings
from raytrainer._worker import host_memory
from support.blocks import Blocks
from support.memory import changed, estimate_of, least_for, limit_data, report_capacity
from support.plain import assert_same_run
from support.pool import Fault, PoolWorkerGroup
from support.tasks import Mlp, adamw, table

pytestmark = pytest.mark.usefixtures("eager_snapshots")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
Deep = partial(Blocks, depth=5)


def reasons(fit):
    return [(count, reason) for count, reason in fit.worker_group.waits if reason]


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
def test_too_few_survivors_save_their_snapshot_and_wait_for_as_many_as_it_takes(fit, pool, optimize):
    train, saved = partial(fit, Deep, table(), steps=4, bitwise=True, checkpoint_every=100), []

    def note_save(event):
        if isinstance(event, rt.events.CheckpointSaved):
            saved.append(event.step)

    with changed(pool, [0], partial(report_capacity, least_for(Deep(), optimize, 3, bitwise=True))):
        faults = [Fault(7, "drain", (1, 2, 3))] if optimize == "sharded" else [Fault(7, "kill", (2, 3))]
        result = train(workers=(1, 4), optimize=optimize, faults=faults, callbacks=[note_save])
    ((count, reason),), (recovery,) = reasons(fit), result.recoveries
    assert count == recovery.workers_after == 3
    assert re.fullmatch(
        r"With [12] workers?, rank 0 needs at least .* and its RLIMIT_DATA has .* MiB\.", reason
    )
    assert saved == [recovery.step, 4]
    assert_same_run(result, train(), Deep, tolerance=0)


def test_workers_on_one_node_share_its_memory(fit, pool):
    with changed(pool, [0, 1], partial(report_capacity, least_for(Deep(), "sharded", 1), shared=True)):
        fit(Deep, table(), steps=1, workers=1)
        with pytest.raises(
            rt.ClusterError, match=r"the 2 that share rank 0's node need .*B\. Put fewer workers on each"
        ):
            fit(Deep, table(), steps=1, workers=2)


class Huge(Mlp):
    """Its 1 GiB of weights is never touched, so it counts only against a resource limit."""

    def __init__(self):
        super().__init__(adamw)
        self.table = nn.Parameter(torch.empty(1 << 14, 1 << 14))

    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.table[0, 0]


@on_linux
def test_a_start_that_no_allowed_count_can_hold_is_refused_before_any_state_exists(fit, pool):
    with changed(pool, [0], partial(limit_data, 5 << 28)):
        with pytest.raises(
            rt.ClusterError, match=r"at least 4.0 GiB .* RLIMIT_DATA .*optimize fully_sharded"
        ):
            fit(Huge, table(), workers=1)
        assert fit.worker_group.inspect(lambda worker: worker._replica) == [None]


class MostlyUnused(Blocks):
    def run_blocks(self, hidden, batch):
        return self.blocks[0](hidden)


class FrozenByTheStep(Blocks):
    def run_step(self, step):
        self.blocks[1:].requires_grad_(False)
        super().run_step(step)


class Custom(torch.optim.AdamW):
    pass


@pytest.mark.parametrize("kind", [MostlyUnused, FrozenByTheStep, partial(Blocks, Custom)])
def test_state_that_may_never_exist_is_no_reason_to_refuse(fit, monkeypatch, kind):
    train = partial(fit, task := partial(kind, depth=5), table(), steps=2, optimize="main")
    expected = train()
    capacity = host_memory.Capacity("node", "node", least_for(Deep(), "main", 1) * 0.6)
    monkeypatch.setattr(host_memory, "capacities", lambda: [capacity])
    assert_same_run(train(), expected, task, tolerance=0)
    with pytest.raises(rt.ClusterError, match="doesn't fit"):
        fit(Deep, table(), steps=1)
    monkeypatch.setenv("RAYTRAINER_MEMORY_CHECK", "0")
    fit(Deep, table(), steps=1)


class Tables(Mlp):
    WEIGHTS = 8 * 1_000_000 * 4

    def __init__(self):
        super().__init__(partial(torch.optim.Adam, amsgrad=True))
        self.tables = nn.ParameterList(torch.ones(1000, 1000) for _ in range(8))

    def compute_loss(self, batch):
        return super().compute_loss(batch) + sum(each[batch["id"]].square().mean() for each in self.tables)


@on_linux
def test_a_smaller_group_that_really_runs_out_of_memory_waits_for_more_workers(fit, pool, caplog):
    train = partial(fit, Tables, table(), steps=3, bitwise=True, snapshots=False)
    with changed(pool, [0], lambda: None):
        fit(Mlp, table(), steps=1, workers=4)  # Its threads and imports are then part of what is in use.
        pool.ask({0: lambda _: limit_data(int(6.5 * Tables.WEIGHTS))})
        result = train(workers=(1, 4), faults=[Fault(4, "kill", (1, 2, 3))])
    assert reasons(fit)[0] == (2, "A group of 1 ran out of memory, and one of 4 had trained.")
    assert "It ran out of memory." in caplog.text
    assert_same_run(result, train(), Tables, tolerance=0)


def too_much(*_):
    return torch.empty(2**50)


class Greedy(Mlp):
    def run_step(self, step):
        super().run_step(step)
        if step.index == 2:
            too_much()


def test_running_out_in_every_group_ends_the_run_once_the_largest_has_failed(fit):
    with pytest.raises(rt.TaskError, match=r"out of memory.*allow_changes=\['plan.micro_batch_size'\]"):
        fit(Greedy, table(), workers=(1, 3), checkpoint_every=1, faults=[Fault(6, "kill", (1, 2))])
    assert [count for count, _ in reasons(fit)][-1] == 3


class GreedyOptimizer(torch.optim.SGD):
    step = too_much


@pytest.mark.parametrize(
    ("task", "optimize", "first", "named", "not_named"),
    [
        (too_much, "sharded", "Shard the weights", "optimize fully_sharded", "micro"),
        (partial(Mlp, GreedyOptimizer), "main", "Shard the optimizer's", "optimize sharded", "micro"),
        (
            type("Task", (Mlp,), {"compute_loss": too_much}),
            "fully_sharded",
            "Lower Plan.micro_batch_size (--plan.micro-batch-size 1)",
            "activation checkpointing",
            "--cluster.optimize",
        ),
    ],
    ids=["build", "update", "forward"],
)
def test_the_advice_depends_on_where_memory_ran_out(fit, task, optimize, first, named, not_named):
    with pytest.raises(rt.TaskError) as failure:
        fit(task, table(), workers=2, optimize=optimize)
    advice = str(failure.value).partition("It ran out of memory. ")[2]
    assert advice.startswith(first)
    assert named in advice
    assert not_named not in advice
    assert "offload" not in advice


def test_the_advice_for_a_gpu_tells_its_memory_from_the_hosts():
    settings = partial(MemorySettings, rt.Plan(batch_size=1, steps=1), "fully_sharded", on_gpu=True)
    assert "--cluster.offload-optimizer" in settings().advice("state", 2, on_host=False)
    offloaded = settings(offload=True, snapshots=True)
    assert re.match(
        r"Use activation.*more than 2.*configure_sharding", offloaded.advice("passes", 2, on_host=False)
    )
    assert re.match(r"Turn snapshots off.*no-offload-optimizer", offloaded.advice("passes", 2, on_host=True))


def test_every_flag_in_the_advice_exists(capsys):
    def main(plan: rt.Plan, cluster: rt.Cluster): ...

    with pytest.raises(SystemExit):
        tyro.cli(main, args=["--help"])
    pattern = r"--(?:plan|cluster)\.[a-z_-]+"
    with open(memory_advice.__file__) as source:
        advised = set(re.findall(pattern, source.read()))
    assert advised <= set(re.findall(pattern, capsys.readouterr().out))


def test_a_fully_sharded_run_keeps_its_snapshots_where_whole_gradients_would_not_fit(fit, pool, caplog):
    task = partial(Blocks, torch.optim.SGD, depth=24)
    whole = estimate_of(task(), "main").most_loaded(1).host.gradients

    def leave_room():  # Three share a node. Their copies take three times the weights.
        host_memory.spare_bytes = lambda: 5.2 * whole

    with changed(pool, [0, 1, 2], leave_room):
        fit(task, table(), steps=2, workers=3, optimize="fully_sharded")
        assert "too little free memory" not in caplog.text
        fit(task, table(), steps=2, workers=3, optimize="sharded")
        assert "too little free memory" in caplog.text


def test_a_start_with_too_few_workers_waits_for_more(fit, pool, monkeypatch):
    def recruit_one_at_first(group, count, recruit=PoolWorkerGroup._recruit):
        recruit(group, count if group.waits else 1)

    monkeypatch.setattr(PoolWorkerGroup, "_recruit", recruit_one_at_first)
    train = partial(fit, Deep, table(), steps=1, bitwise=True)
    with changed(pool, [0], partial(report_capacity, least_for(Deep(), "fully_sharded", 3, bitwise=True))):
        result = train(workers=(1, 4), optimize="fully_sharded")
    assert ([count for count, _ in reasons(fit)], result.recoveries) == ([3], ())
    assert_same_run(result, train(), Deep, tolerance=0)


def test_a_fully_sharded_survivor_and_a_new_worker_start_again_from_step_0(fit):
    train = partial(fit, Blocks, table(), steps=2, bitwise=True, snapshots=False)
    result = train(workers=2, optimize="fully_sharded", faults=[Fault(4, "kill", (1,))])
    assert [each.step for each in result.recoveries] == [0]
    assert_same_run(result, train(), Blocks, tolerance=0)
