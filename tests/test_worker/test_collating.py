"""A helper process that collates ahead changes no result, and leaves nothing behind."""

import dataclasses
import logging
import os
import random
import signal
import socket
import sys
import threading
import warnings
from contextlib import closing
from functools import cache, partial

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import raytrainer as rt
from raytrainer._comm.group import Group
from raytrainer._engine.replica import Replica
from raytrainer._engine.stopwatch import Stopwatch
from raytrainer._worker.collating import collator, costs
from raytrainer._worker.collating.collator import Collator
from raytrainer._worker.collating.serving import StepColumns
from support.plain import assert_same_run
from support.processes import is_running, wait_until
from support.tasks import Mlp, Noisy, table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a helper")

EAGER = {"_FIRST_TRY_AFTER_SECONDS": 0, "_MIN_SECONDS_A_STEP": 0, "_MIN_SHARE_OF_TIME": 0}
USUAL = {name: getattr(costs, name) for name in EAGER}
# Two steps are timed, the third starts the helper, and the fourth was read by then. Later ones are spot checks.
IN_LINE = [0, 1, 2, 3, 4, 5, 7]
LEVEL = 0


@pytest.fixture(autouse=True)
def in_line(monkeypatch):
    """Any `collate` gets a helper at once. Returns the steps that this process collates itself."""
    for name, value in EAGER.items():
        monkeypatch.setattr(costs, name, value)
    steps, collate = [], StepColumns.collate
    monkeypatch.setattr(StepColumns, "collate", lambda rows, on: steps.append(rows.step) or collate(rows, on))
    return steps


def rows_of(count):
    for step in range(count):
        yield StepColumns(step, [4], {0: {"x": np.arange(4.0) + step, "step": np.array(step)}})


def collator_of(task):
    return closing(
        Collator(Replica(task, rt.Plan(batch_size=4, epochs=1), torch.device("cpu"), Group(), Stopwatch()))
    )


def batches_of(task, before_step=lambda task, step: None, steps=10):
    batches = []
    with collator_of(task) as under_test:
        for step, collate in enumerate(under_test.each_step(rows_of(steps))):
            before_step(task, step)
            batches.append(collate()[0][0])
    return batches


def task_with(collate, **attributes):
    task = type("Custom", (rt.Task,), {"collate": collate, "__module__": __name__})()
    for name, value in attributes.items():
        setattr(task, name, value)
    return task


def helper_pid(under_test):
    return under_test._helper._process._pid


class Random(Noisy):
    """It draws from every generator, from two of them only for rare rows, while dropout draws too."""

    def configure_metrics(self):
        return {}

    def compute_loss(self, batch):
        return super().compute_loss(batch)["loss"]

    def collate(self, columns):
        batch = super().collate(columns)
        if (batch["id"] % 31 == 0).any():
            batch["x"] += torch.rand(5) + random.random()
        return batch

    def loss_weight(self, batch):
        return batch["y"].sum() + 1


def test_a_run_has_the_same_bits_and_keeps_one_helper_over_its_ranges(fit, in_line, monkeypatch):
    helpers, make = [], collator.Helper
    monkeypatch.setattr(collator, "Helper", lambda replica: helpers.append(make(replica)) or helpers[-1])
    run = partial(fit, Random, table(), table(9), epochs=4)
    ahead = run()
    assert len(helpers) == 1
    assert set(range(20)) - set(in_line) == {7, 9, 11, 12, 14, 16, 17, 18, 19}
    assert not psutil.pid_exists(helpers[0]._process._pid)
    monkeypatch.setattr(collator, "CAN_FORK", False)
    assert_same_run(ahead, run(), Random, tolerance=0)


def test_a_killed_worker_takes_its_helper_along_and_the_run_keeps_its_bits(fit, pool, monkeypatch):
    def configure(settings):
        pool.ask(dict.fromkeys(range(pool.size), lambda _: vars(costs).update(settings)))

    def kill_a_worker(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 4 and not helpers:
            pids = fit.worker_group.inspect(lambda worker: worker._collator._helper._process._pid)
            helpers.extend(map(psutil.Process, pids))
            helpers[0].suspend()  # It can't notice that its connection has closed.
            fit.worker_group.kill_at_next_call(0)

    helpers = []
    configure(EAGER)
    try:
        result = fit(Random, table(), workers=(1, 2), bitwise=True, callbacks=[kill_a_worker])
    finally:
        configure(USUAL)
    assert result.recoveries
    wait_until(lambda: not any(map(is_running, helpers)), "the helpers to end", 10)
    monkeypatch.setattr(collator, "CAN_FORK", False)
    assert_same_run(result, fit(Random, table(), bitwise=True), Random, tolerance=0)


@dataclasses.dataclass
class Settings:
    level: int = 0


def set_global(task, level):
    global LEVEL
    LEVEL = level


def leveled(read):
    task = task_with(
        lambda self, columns: float(read(self)), level=0, settings=Settings(), net=nn.Linear(1, 1)
    )
    task.levels, task.net.level, type(task).shared = np.zeros(1000), 0, 0
    task.register_buffer("counter", torch.zeros(()))
    return task


CURRICULA = {
    "an attribute": (lambda self: self.level, lambda task, level: setattr(task, "level", level)),
    "a new attribute": (
        lambda self: getattr(self, "new", 0),
        lambda task, level: setattr(task, "new", level),
    ),
    "through vars": (lambda self: vars(self)["level"], lambda task, level: setattr(task, "level", level)),
    "a model's": (lambda self: self.net.level, lambda task, level: setattr(task.net, "level", level)),
    "an object's": (
        lambda self: self.settings.level,
        lambda task, level: setattr(task.settings, "level", level),
    ),
    "a class's": (lambda self: type(self).shared, lambda task, level: setattr(type(task), "shared", level)),
    "an array's end": (lambda self: self.levels[-1], lambda task, level: task.levels.put(-1, level)),
    "a buffer": (lambda self: self.counter, lambda task, level: task.counter.data.fill_(level)),
    "a global": (lambda self: LEVEL, set_global),
}


@pytest.mark.parametrize("what", CURRICULA)
def test_a_value_that_changes_is_never_stale(what, in_line, monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    read, write = CURRICULA[what]
    assert batches_of(leveled(read), lambda task, step: step == 8 and write(task, 1)) == [0] * 8 + [1, 1]
    assert in_line == [*IN_LINE, 8, 9]


def test_a_cache_that_is_cleared_is_never_stale(in_line):
    def advance(task, step):
        if step == 8:
            task.level = 1
            level_of.cache_clear()

    level_of = cache(lambda task: task.level)
    assert batches_of(leveled(level_of), advance) == [0] * 8 + [1, 1]
    assert in_line == [*IN_LINE, 8, 9]


def test_what_collate_does_not_read_may_change(in_line):
    def train(task, step):
        task.level = step
        task.net.weight.data += 1

    assert batches_of(leveled(lambda self: self.net.level), train) == [0] * 10
    assert in_line == IN_LINE


def test_a_weight_that_only_rare_rows_read_is_current():
    task = task_with(
        lambda self, columns: self.net.bias.item() if columns["step"] == 6 else 0, net=nn.Linear(1, 1)
    )
    assert batches_of(task, lambda task, step: task.net.bias.data.fill_(step), 7)[6] == 6


def test_rare_writes_output_and_odd_batches_happen_once_and_in_the_worker(tmp_path, capfd, caplog):
    def write_a_file(self):
        with open(path, "a") as file:
            file.write("once")

    def only_in_step_6(act):
        task = task_with(lambda self, columns: act(self) if columns["step"] == 6 else None, seen=[])
        return task, batches_of(task, steps=7)[6]

    path = str(tmp_path / "file")
    assert only_in_step_6(lambda self: self.seen.append(6))[0].seen == [6]
    assert only_in_step_6(lambda self: setattr(self, "last", 6))[0].last == 6
    assert only_in_step_6(lambda self: lambda: 6)[1]() == 6
    only_in_step_6(write_a_file)
    only_in_step_6(lambda self: print("once"))
    only_in_step_6(lambda self: logging.getLogger("job").warning("once"))
    with pytest.warns(UserWarning, match="once"):
        only_in_step_6(lambda self: warnings.warn("once", stacklevel=1))
    assert ((tmp_path / "file").read_text(), capfd.readouterr().out, caplog.messages) == (
        "once",
        "once\n",
        ["once"],
    )


def test_a_state_that_pickle_hides_keeps_collate_in_line():
    class Counter:
        calls = 0

        def __getstate__(self):
            return None

        def next(self):
            self.calls += 1
            return self.calls

    assert batches_of(task_with(lambda self, columns: self.counter.next(), counter=Counter())) == [
        *range(1, 11)
    ]


def test_a_spot_check_warns_of_a_change_that_the_digests_miss(monkeypatch, caplog):
    monkeypatch.setenv("LEVEL", "0")
    task = task_with(lambda self, columns: int(os.environ["LEVEL"]))
    assert (
        batches_of(task, lambda task, step: step == 7 and monkeypatch.setenv("LEVEL", "1"))
        == [0] * 7 + [1] * 3
    )
    assert "In step 8, collate gave another batch" in caplog.text


def test_an_error_is_raised_in_its_own_step(fit, in_line):
    class Failing(Mlp):
        def collate(self, columns):
            if 72 in columns["id"]:
                raise ValueError("a bad row")
            return super().collate(columns)

    with pytest.raises(rt.TaskError, match=r"(?s)in step 7, raised ValueError.*in collate.*a bad row"):
        fit(Failing, table(120))


def test_a_batch_keeps_its_class_its_strides_and_its_shared_memory(in_line):
    @dataclasses.dataclass
    class Batch:
        whole: torch.Tensor
        part: torch.Tensor
        others: list

    def collate(self, columns):
        whole = torch.from_numpy(columns["x"]).bfloat16().view(2, 2).T
        return Batch(whole, whole[1], [torch.zeros(0, 3), torch.eye(2).to_sparse(), columns["x"], "text"])

    batch = batches_of(task_with(collate))[6]
    assert in_line == IN_LINE
    batch.part.zero_()
    assert (type(batch), batch.whole.stride(), batch.whole.tolist()) == (Batch, (1, 2), [[6, 8], [0, 0]])


def test_a_sum_over_several_threads_keeps_its_bits(in_line, request):
    def collate(self, columns):
        return torch.randn(1 << 18, dtype=torch.float32).sum()

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    alone = batches_of(task_with(collate))
    torch.set_num_threads(3)
    assert batches_of(task_with(collate)) != alone
    assert in_line == IN_LINE * 2  # A spot check that failed would have ended the helper.


@pytest.mark.parametrize(
    ("number", "warning"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "gave no answer")]
)
def test_a_helper_that_dies_or_hangs_costs_only_a_warning(number, warning, monkeypatch, caplog):
    with collator_of(task_with(lambda self, columns: int(columns["step"]))) as under_test:
        batches = [collate()[0][0] for collate in under_test.each_step(rows_of(3))]
        os.kill(pid := helper_pid(under_test), number)
        if number == signal.SIGSTOP:
            monkeypatch.setattr(Collator, "_timeout", 0.1)
        batches += [collate()[0][0] for collate in under_test.each_step(rows_of(3))]
        assert not psutil.pid_exists(pid)
    assert batches == [0, 1, 2] * 2
    assert warning in caplog.text


def test_the_helper_holds_neither_the_workers_sockets_nor_its_model():
    size = 1 << 27
    task = task_with(lambda self, columns: self.table[-1].item(), table=torch.arange(1 << 17))
    ours, peer = socket.socketpair()

    def helper_memory():
        with collator_of(task) as under_test:
            assert [collate()[0][0] for collate in under_test.each_step(rows_of(7))] == [(1 << 17) - 1] * 7
            ours.close()
            assert peer.recv(1, socket.MSG_DONTWAIT) == b""
            return psutil.Process(helper_pid(under_test)).memory_info().rss

    with peer:
        without = helper_memory()
        task.weight = nn.Parameter(torch.ones(size // 8))
        assert helper_memory() - without < size / 4


def test_the_next_rows_delay_nothing_and_a_halt_drops_them():
    def slow_stream():
        try:
            yield from rows_of(7)
            arrived.wait()
            yield from rows_of(1)
        finally:
            closed.set()

    arrived, closed = threading.Event(), threading.Event()
    with collator_of(task_with(lambda self, columns: int(columns["step"]))) as under_test:
        with closing(under_test.each_step(slow_stream())) as steps:
            assert [next(steps)()[0][0] for _ in range(7)] == [*range(7)]
        arrived.set()
        assert closed.wait(10)
        assert [collate()[0][0] for collate in under_test.each_step(rows_of(5))] == [*range(5)]


def test_an_error_in_the_next_rows_waits_for_their_step():
    def broken_stream():
        yield from rows_of(7)
        raise rt.DataError("unreadable")

    with collator_of(task_with(lambda self, columns: int(columns["step"]))) as under_test:
        steps = under_test.each_step(broken_stream())
        assert [next(steps)()[0][0] for _ in range(7)] == [*range(7)]
        with pytest.raises(rt.DataError, match="unreadable"):
            next(steps)


def test_the_default_collate_gets_no_helper(in_line):
    batches_of(Mlp())
    assert in_line == [*range(10)]


def steps_until_a_helper(policy, collate_seconds, step_seconds):
    for step in range(10_000):
        if policy.wants_helper(step * step_seconds):
            return step
        policy.note_in_line(collate_seconds, step * step_seconds)
    return None


def test_a_helper_is_tried_only_where_collating_matters_and_less_often_after_a_failure(monkeypatch):
    for name, value in USUAL.items():
        monkeypatch.setattr(costs, name, value)
    assert steps_until_a_helper(costs.Costs(), 0.001, 0.002) is None
    assert steps_until_a_helper(costs.Costs(), 0.01, 1) is None
    policy = costs.Costs()
    assert steps_until_a_helper(policy, 1 / 8, 1) == 9
    assert [policy.pays_off(1 / 4) for _ in range(32)] == [True] * 31 + [False]
    policy.note_stop()
    assert steps_until_a_helper(policy, 1 / 8, 1) == 17
    assert all(policy.pays_off(0) for _ in range(64))
    policy.note_stop()
    assert steps_until_a_helper(policy, 1 / 8, 1) == 9
