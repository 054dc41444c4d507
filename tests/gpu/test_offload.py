"""With `offload_optimizer` the GPU holds at most two pieces of optimizer state, and the bits stay the same."""

import gc
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_engine.test_optimizer_state import (
    CountsInGroups,
    CountsOnItself,
    CountsWhatItUpdates,
    Custom,
    HoldsOtherTypes,
    ScheduleFree,
    Wrapping,
)
from torch import nn, optim

import raytrainer as rt
from raytrainer._checkpoint.format import Checkpoint
from raytrainer._core.storage import Location
from raytrainer._worker.worker import Worker
from support.gpu import DEVICE, SIMULATED, counting_waits, needs_simulation, simulation
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop
from support.pool import Fault, PoolWorkerGroup
from support.state_meter import take_peak, watched
from support.tasks import Mlp, SplitMlp, adamw, table

WIDTH, LAYERS = 12, 8
# A piece is at most an eighth of the weights. Here that is one layer, in float64.
PIECE = (WIDTH + 1) * WIDTH * 8
ROWS = table(24)


class Deep(rt.Task):
    """Its last layer gets a gradient in every other step, and `unused` never does."""

    def __init__(self, kind=optim.AdamW, sparse=False, **settings):
        super().__init__()
        self.kind, self.settings = kind, settings
        torch.manual_seed(7)
        self.embedding, self.unused = (
            nn.Embedding(WIDTH, WIDTH, sparse=sparse),
            nn.Parameter(torch.ones(2, 2)),
        )
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=n == 0) for n in range(LAYERS - 1))

    def compute_loss(self, batch):
        hidden = self.embedding(batch["id"] % 7)
        for layer in self.layers if batch["id"][0] >= 12 else self.layers[:-1]:
            hidden = hidden + layer(hidden)
        return F.cross_entropy(hidden, batch["y"])

    def configure_optimizers(self, total_steps):
        parameters = [p for p in self.parameters() if p.ndim == 2 or self.kind is not optim.Muon]
        optimizer = watched(self.kind, parameters, **self.settings)
        return optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.2 * 0.8**step)


class Embeddings(Deep):
    def __init__(self, kind, **settings):
        super().__init__(kind, **settings)
        del self.embedding
        self.layers = nn.ModuleList(nn.Embedding(WIDTH, WIDTH, sparse=True) for _ in range(LAYERS))

    def compute_loss(self, batch):
        return F.cross_entropy(sum(layer(batch["id"] % 7) for layer in self.layers), batch["y"])


class CountsInPlace(Custom):
    """It counts in a tensor, a list and its shared state, and in each group only if that has a gradient."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters[:4]}, {"params": parameters[4:]}])
        self.state["calls"] = {"tensor": torch.zeros((), device=parameters[0].device), "list": []}

    def begin(self, group):
        self.state["calls"]["tensor"] += 1
        self.state["calls"]["list"].append(0)
        if any(parameter.grad is not None for parameter in group["params"]):
            group["step"] = group.get("step", 0) + 1

    def update(self, parameter, state, group):
        count = self.state["calls"]["tensor"].item() + len(self.state["calls"]["list"]) + group["step"]
        state["sum"] = state.get("sum", 0) + parameter.grad
        parameter -= group["lr"] / count * state["sum"]


class WrapsACounter(Wrapping):
    def __init__(self, parameters):
        self.inner = CountsOnItself(parameters)
        optim.Optimizer.__init__(self, self.inner.param_groups, {})


@pytest.fixture
def run(on_gpu):
    take_peak()
    return partial(on_gpu, micro_batch_size=12)


def workers_peaks(pool):
    return pool.ask(dict.fromkeys(range(2), lambda _: take_peak()))


def assert_two_pieces(peak, copies):
    assert not SIMULATED or (0 < peak <= 2 * copies * PIECE if copies else peak == 0)


def saved_state(result):
    saved = Checkpoint.open(Location.parse(result.checkpoint)).state()
    values = saved.fetch([(key, None) for key in saved.under("optimizer")])
    return {key: value.to_dense() for key, value in values.items() if torch.is_tensor(value)}


# Each has the number of tensors in a weight's state, as a multiple of the weight's size.
OPTIMIZERS = {
    "fused AdamW": (partial(Deep, optim.AdamW, lr=0.1, fused=True), 2),
    "SGD": (partial(Deep, optim.SGD, lr=0.1, momentum=0.9, dampening=0.1), 1),
    "Adagrad": (partial(Deep, optim.Adagrad, lr=0.1, initial_accumulator_value=0.1), 1),
    "Muon": (partial(Deep, optim.Muon, lr=0.1), 1),
    "Adafactor": (partial(Deep, optim.Adafactor, lr=0.1), 3 / WIDTH),
    "SparseAdam": (partial(Embeddings, optim.SparseAdam, lr=0.1), 2),
    "counts in groups": (partial(Deep, CountsInGroups), 0),
    "counts on itself": (partial(Deep, CountsOnItself), 0),
    "counts in place": (partial(Deep, CountsInPlace), 1),
    "nested state": (partial(Deep, HoldsOtherTypes), 2.2),
    "wrapper": (partial(Deep, Wrapping), 2),
}


@pytest.mark.parametrize(("task", "copies"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_two_pieces_at_most_give_the_same_bits_and_state_through_a_resume(run, task, copies):
    interrupted(run, 1, task, ROWS, offload_optimizer=True, name="run")
    result = run(task, ROWS, offload_optimizer=True, name="run")
    assert_two_pieces(take_peak(), copies)
    expected = run(task, ROWS)
    assert not SIMULATED or take_peak() >= 5 * copies * PIECE
    assert_same_run(result, expected, task, tolerance=0)
    torch.testing.assert_close(saved_state(result), saved_state(expected), atol=0, rtol=0)
    plain = plain_loop(task, ROWS, device=DEVICE).task.cpu()
    torch.testing.assert_close(rt.load(task, result.checkpoint).state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "task",
    [partial(Deep, WrapsACounter), partial(Embeddings, optim.SGD, momentum=0.9), partial(SplitMlp, adamw)],
    ids=["a wrapped counter", "sparse state", "a layer on the CPU"],
)
def test_unusual_state_gives_the_same_bits(run, task):
    assert_same_run(run(task, ROWS, offload_optimizer=True), run(task, ROWS), task, tolerance=0)


def test_a_schedule_free_optimizer_switches_piece_by_piece(run):
    run = partial(run, task := partial(Deep, ScheduleFree), ROWS, table(9))
    interrupted(run, 3, offload_optimizer=True, name="run")
    result = run(offload_optimizer=True, name="run")
    assert_two_pieces(take_peak(), 1)
    assert_same_run(result, run(), task, tolerance=0)


class TwoOptimizers(Deep):
    """Both hold the embedding."""

    def configure_optimizers(self, total_steps):
        matrices = [p for p in self.parameters() if p.ndim == 2]
        return {
            "matrices": watched(optim.SGD, matrices, lr=0.02, momentum=0.9),
            "rest": watched(optim.Adagrad, [self.embedding.weight, self.layers[0].bias]),
        }


def test_several_optimizers_share_the_two_pieces_and_the_flag_may_change_between_resumes(run):
    run = partial(run, TwoOptimizers, ROWS)
    interrupted(run, 1, name="run")
    take_peak()
    interrupted(run, 3, offload_optimizer=True, name="run")
    assert_two_pieces(take_peak(), 1)
    assert_same_run(run(name="run"), run(), TwoOptimizers, tolerance=0)


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_every_mode_keeps_the_bound_and_the_bits_through_a_snapshot(
    run, pool, eager_snapshots, monkeypatch, optimize
):
    task = partial(Deep, optim.Adagrad, lr=0.1)
    run = partial(run, task, ROWS, micro_batch_size=6, bitwise=True)
    calls, each = [], PoolWorkerGroup.each
    monkeypatch.setattr(PoolWorkerGroup, "each", lambda *args: calls.append(args[1]) or each(*args))
    workers_peaks(pool)
    faults = [Fault(7, "drain", (0,))]
    result = run(workers=(1, 2), optimize=optimize, offload_optimizer=True, faults=faults)
    assert Worker.load_snapshot in calls
    for peak in workers_peaks(pool):
        assert_two_pieces(peak, 1 / 2)  # These weights are float32.
    assert_same_run(result, run(), task, tolerance=0)


class Large(Deep):
    """Its layers are just large enough to be fully sharded."""

    WIDTH = 320

    def __init__(self, kind, **settings):
        super().__init__(kind, **settings)
        self.embedding = nn.Embedding(7, self.WIDTH)
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH, bias=False) for _ in range(6))


@pytest.mark.parametrize(("kind", "bitwise"), [(optim.Adagrad, False), (ScheduleFree, True)])
def test_fully_sharded_keeps_the_bound_and_the_bits_through_a_snapshot(
    run, pool, eager_snapshots, kind, bitwise
):
    task, faults = partial(Large, kind), [Fault(7, "drain", (0,))]
    run = partial(run, task, ROWS, steps=3, micro_batch_size=6, bitwise=bitwise, faults=faults)
    run = partial(run, workers=(1, 2), optimize="fully_sharded")
    workers_peaks(pool)
    result = run(offload_optimizer=True)
    assert [0 < each.step < 3 for each in result.recoveries] == [True]
    assert not SIMULATED or all(0 < peak <= 2 * 4 * Large.WIDTH**2 for peak in workers_peaks(pool))
    assert_same_run(result, run(workers=0, optimize="main") if bitwise else run(), task, tolerance=0)


def test_slices_of_state_that_was_made_up_front_match_a_plain_loop(run):
    task = partial(Deep, optim.Adagrad, lr=0.1, initial_accumulator_value=0.1)
    result = run(task, ROWS, workers=2, offload_optimizer=True)
    assert_matches_plain(result, task, plain_loop(task, ROWS))


def test_state_rests_complete_in_the_same_pinned_memory_for_one_more_wait(run):
    seen, waits = [], []

    class Looking(Mlp):
        def configure_optimizers(self, total_steps):
            self.adamw = adamw(self.parameters())
            return self.adamw

        def run_step(self, step):
            with counting_waits(waits):
                step.minimize(self.compute_loss)
            assert not SIMULATED or simulation.runtime.gpu.downloads_under_way == 0
            seen.append(
                [value for each in self.adamw.state.values() for value in each.values() if value.ndim]
            )

    run(Looking, ROWS, offload_optimizer=True)
    assert all(
        hasattr(each.untyped_storage(), "pinned") if SIMULATED else each.is_pinned() for each in seen[0]
    )
    assert (len(seen[0]), list(map(id, seen[0]))) == (8, list(map(id, seen[-1])))
    assert waits[2] <= 2


@needs_simulation
def test_pinned_state_is_not_freed_after_a_device_side_assert(run, monkeypatch):
    class Failing(Deep):
        def run_step(self, step):
            super().run_step(step)
            simulation.runtime.gpu.fail(*simulation.runtime.ASSERT)

    gc.collect()
    aborts = []
    monkeypatch.setattr("os.abort", lambda: aborts.append(True))
    monkeypatch.setattr(simulation.runtime.gpu, "error", None)
    with pytest.raises(rt.TaskError, match="device-side assert"):
        run(Failing, ROWS, offload_optimizer=True)
    gc.collect()
    assert not aborts


class Undeclared(optim.AdamW):
    pass


def test_an_optimizer_that_may_couple_its_tensors_is_refused_before_step_1_but_not_on_a_cpu(run):
    events, run = [], partial(run, partial(Mlp, Undeclared), ROWS, optimize="main")
    with pytest.raises(rt.ConfigError, match=r"Undeclared can't be offloaded.*couple.*off\..*shard_by"):
        run(offload_optimizer=True, callbacks=[events.append])
    assert events == []
    assert_same_run(run(device="cpu", offload_optimizer=True), run(device="cpu"), Mlp, tolerance=0)


class CountsByIterator(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.calls = itertools.count()

    def begin(self, group):
        next(self.calls)


class DecaysAll(Custom):
    def begin(self, group):
        for parameter in group["params"]:
            parameter.mul_(0.99)


class CountsForAll(Custom):
    def begin(self, group):
        for parameter in group["params"]:
            self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1


class HoldsAView(Custom):
    def update(self, parameter, state, group):
        state["flat"] = state.setdefault("sum", torch.zeros_like(parameter)).view(-1)


class HidesItsState(Wrapping):
    inner = property(lambda self: self.get_inner())

    def __init__(self, parameters):
        inner = optim.Adam(parameters)
        self.get_inner = lambda: inner
        optim.Optimizer.__init__(self, inner.param_groups, {})


def test_state_that_cannot_be_reached_stops_a_resume_too(run):
    run = partial(run, partial(Mlp, HidesItsState), ROWS, name="run")
    interrupted(run, 1)
    with pytest.raises(rt.TaskError, match="can't reach it"):
        run(offload_optimizer=True)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (CountsWhatItUpdates, "'elements' depends on which tensors"),
        (CountsByIterator, "'calls' changes with each call"),
        (DecaysAll, "changes tensors that have no gradient"),
        (CountsForAll, "changes tensors that have no gradient"),
        (HoldsAView, "shares its memory"),
        (HidesItsState, "can't reach it"),
    ],
)
def test_an_optimizer_that_pieces_would_change_stops_the_first_step(run, kind, cause):
    with pytest.raises(rt.TaskError, match=f"{cause}.*turn offload_optimizer off"):
        run(partial(Mlp, kind), ROWS, steps=1, offload_optimizer=True)


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_step_hooks_get_a_warning(run, caplog, register):
    def hooked(parameters):
        getattr(optimizer := adamw(parameters), register)(lambda *_: None)
        return optimizer

    run(partial(Mlp, hooked), ROWS, steps=1, offload_optimizer=True)
    assert caplog.text.count("AdamW has step hooks") == 1
