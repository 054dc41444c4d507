"""Any optimizer that can be served gives the plain loop's result, and holds state only at its owners."""

import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import raytrainer as rt
from raytrainer._comm.group import Group
from raytrainer._driver.loop import Driver
from raytrainer._engine.optim.named import read_optimizers
from raytrainer._engine.strategies.owners import Ownable, assign_owners, assign_stripes
from raytrainer._engine.strategies.replicated.owned_optimizers import OwnedOptimizers
from support.plain import assert_matches_plain, curve, interrupted, plain_loop
from support.tasks import Mlp, adamw, sgd, table

ELEMENTWISE = ["ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


def assert_matches_through_a_resize(fit, task, tolerance=1e-9, last="sharded"):
    interrupted(fit, 3, task, table(), workers=3, optimize=last, name="run")
    interrupted(fit, 7, task, table(), workers=4, optimize="main", name="run")
    result = fit(task, table(), workers=2, optimize=last, name="run")
    assert_matches_plain(result, task, plain_loop(task, table()), tolerance)


@pytest.mark.parametrize("name", [*ELEMENTWISE, "Adafactor"])
def test_torchs_optimizers_match_through_resizes(fit, name):
    assert_matches_through_a_resize(fit, partial(Mlp, partial(getattr(optim, name), lr=0.01)))


def test_muon_matches_when_sharded(fit):
    task = partial(Mlp, lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02))
    plain = plain_loop(task, table())
    result = fit(task, table(), workers=3)
    torch.testing.assert_close(
        rt.load(task, result.checkpoint).state_dict(), plain.task.state_dict(), atol=1e-9, rtol=0
    )


class Tied(rt.Task):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(3)
        self.embedding, self.norm = nn.Embedding(50, 6, sparse=sparse), nn.LayerNorm(6)
        self.head, self.frozen = nn.Linear(6, 50), nn.Linear(6, 6).requires_grad_(False)
        self.head.weight = self.embedding.weight

    def compute_loss(self, batch):
        return F.cross_entropy(self.head(self.norm(self.frozen(self.embedding(batch["id"])))), batch["y"])

    def configure_optimizers(self, total_steps):
        groups = [
            {"params": [("embedding", self.embedding.weight)], "weight_decay": 0.3},
            {
                "params": [*self.norm.named_parameters(), ("head", self.head.bias)],
                "weight_decay": 0,
                "lr": 0.05,
            },
            {"params": list(self.frozen.named_parameters("frozen"))},
        ]
        return optim.AdamW(groups, lr=0.01)


@pytest.mark.parametrize("sparse", [False, True])
def test_tied_weights_groups_and_a_frozen_group_match_through_resizes(fit, sparse):
    assert_matches_through_a_resize(fit, partial(Tied, sparse))


def test_each_groups_rate_is_logged(fit):
    result = fit(Tied, table(), steps=1)
    assert (curve(result, "train/lr"), curve(result, "train/lr/group1")) == ([0.01], [0.05])


class Lookup(rt.Task):
    def __init__(self, optimizer):
        super().__init__()
        torch.manual_seed(3)
        self.embedding, self.optimizer = nn.Embedding(17, 3, sparse=True), optimizer

    def compute_loss(self, batch):
        return F.cross_entropy(self.embedding(batch["id"] % 17), batch["y"])

    def configure_optimizers(self, total_steps):
        return self.optimizer(self.parameters(), lr=0.1)


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.SGD, optim.Adagrad])
def test_one_sparse_tensor_trains_where_most_workers_own_nothing(fit, optimizer):
    assert_matches_through_a_resize(fit, partial(Lookup, optimizer))


class Coupled(optim.Optimizer):
    """Scales by a running norm over all tensors, and assumes that each has a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.state["steps"] = self.state.get("steps", 0) + 1
        group["scale"] += math.hypot(*(p.grad.norm() for p in group["params"])) / self.state["steps"]
        for parameter in group["params"]:
            parameter -= group["lr"] / group["scale"] * parameter.grad


class Declared(optim.Optimizer):
    shard_by = "tensor"

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                norms = self.state[parameter].setdefault("norms", [])
                norms.append(parameter.grad.norm().item())
                parameter -= 0.05 * parameter.grad / max(norms)


def test_the_users_own_optimizer_works_on_rank_0(fit):
    assert_matches_through_a_resize(fit, partial(Mlp, Coupled), last="main")


def test_the_users_own_optimizer_is_sharded_once_it_declares_how(fit):
    assert_matches_through_a_resize(fit, partial(Mlp, Declared))


class Tweaked(optim.AdamW):
    pass


@pytest.mark.parametrize("optimizer", [Coupled, Tweaked])
def test_an_unknown_optimizer_is_not_sharded_on_trust(fit, optimizer):
    with pytest.raises(
        rt.ConfigError, match=rf"{optimizer.__name__} can't be sharded.*optimize='main'.*shard_by"
    ):
        fit(partial(Mlp, optimizer), table(), workers=2)


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_lbfgs_is_refused_before_step_1(fit, optimize):
    events = []
    with pytest.raises(rt.ConfigError, match=r"LBFGS.*AdamW or SGD"):
        fit(partial(Mlp, optim.LBFGS), table(), workers=2, optimize=optimize, callbacks=[events.append])
    assert events == []


def test_an_optimizer_that_holds_parameters_from_before_the_move_is_refused(fit):
    class Early(Mlp):
        def __init__(self):
            super().__init__()
            self.early = sgd(self.parameters())

        def place(self, device):
            self.net.load_state_dict(self.net.state_dict(), assign=True)

        def configure_optimizers(self, total_steps):
            return self.early

    with pytest.raises(rt.TaskError, match="before the move to the device"):
        fit(Early, table())


class Thawing(Mlp):
    def __init__(self):
        super().__init__(adamw)
        self.net[0].requires_grad_(False)

    def run_step(self, step):
        if step.index == 2:
            self.net[0].requires_grad_(True)
        super().run_step(step)


def test_a_layer_thawed_during_the_run_stays_thawed_after_a_resume(fit):
    expected = rt.load(Thawing, fit(Thawing, table()).checkpoint)
    interrupted(fit, 4, Thawing, table(), workers=2, name="run")
    resumed = rt.load(Thawing, fit(Thawing, table(), workers=3, name="run").checkpoint)
    assert not torch.equal(expected.net[0].weight, Thawing().net[0].weight)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "fused"),
    [
        (optim.Adam, True),
        (optim.AdamW, True),
        (partial(optim.AdamW, fused=False), False),
        (partial(optim.AdamW, foreach=True), None),
        (partial(optim.AdamW, foreach=False), None),
        (sgd, None),
    ],
)
def test_adam_is_fused_unless_the_user_chose_a_kernel(fit, optimizer, fused):
    fit(partial(Mlp, optimizer), table(), workers=2, steps=1)
    groups = fit.worker_group.inspect(
        lambda worker: worker.engine.optimizers["default"].optimizer.param_groups
    )
    assert [group["fused"] for (group,) in groups] == [fused, fused]


def test_what_the_driver_gets_for_a_step_does_not_grow_with_the_model(fit, monkeypatch):
    class Deep(Mlp):
        def __init__(self):
            super().__init__(width=400)
            self.net.extend(nn.Linear(3, 3) for _ in range(100))

    book, sizes = Driver._on_progress, []

    def measuring(driver, progress_report):
        sizes.append(len(pickle.dumps(progress_report.reports)))
        return book(driver, progress_report)

    monkeypatch.setattr(Driver, "_on_progress", measuring)
    for task in (Mlp, Deep):
        fit(task, table(), workers=2, steps=1)
    small, large = sizes
    assert large <= 1.1 * small


def state_sizes(fit):
    def size(worker):
        (named,) = worker.engine.optimizers.values()
        return sum(
            value.numel()
            for state in named.optimizer.state.values()
            for value in state.values()
            if value.ndim
        )

    return fit.worker_group.inspect(size)


@pytest.mark.parametrize(("optimizer", "copies"), [(adamw, 2), (sgd, 1), (optim.Adagrad, 1)])
def test_state_lies_on_rank_0_or_in_even_shares(fit, optimizer, copies):
    class Embedded(Mlp):
        def __init__(self):
            super().__init__(optimizer, width=200)
            self.embedding = nn.Embedding(400, 5)

        def compute_loss(self, batch):
            return super().compute_loss({**batch, "x": self.embedding(batch["id"])})

    whole = copies * sum(parameter.numel() for parameter in Embedded().parameters())
    fit(Embedded, table(), workers=4, optimize="main", steps=1)
    assert state_sizes(fit) == [whole, 0, 0, 0]
    fit(Embedded, table(), workers=4, optimize="sharded", steps=1)
    assert sum(state_sizes(fit)) == whole
    assert max(state_sizes(fit)) <= 1.15 * whole / 4


@pytest.mark.parametrize("assign", [assign_owners, assign_stripes])
@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(64, 3000), st.integers(1, 50)), min_size=1, max_size=30), st.integers(1, 8)
)
def test_every_row_has_one_owner_and_no_owner_much_more_than_its_share(assign, shapes, workers):
    shards = assign([Ownable(str(n), shape, True) for n, shape in enumerate(shapes)], workers)
    loads, covered = [0] * workers, [[] for _ in shapes]
    for shard in shards:
        height, width = shapes[int(shard.name)]
        covered[int(shard.name)] += shard.rows or range(height)
        loads[shard.owner] += len(shard.rows or range(height)) * width
    assert covered == [list(range(height)) for height, _ in shapes]
    assert max(loads) <= 1.15 * sum(loads) / workers


@pytest.mark.parametrize("workers", [2, 4, 8])
@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_no_worker_holds_much_over_its_share_where_an_embedding_is_half_the_model(optimizer, workers):
    def held_by(group):
        model = nn.Sequential(nn.Embedding(321, 64), *(nn.Linear(64, 64) for _ in range(5)))
        by_name = read_optimizers(optimizer(model.parameters()))
        optimizers = OwnedOptimizers(model, by_name, group, sharded=True, may_slice=True)
        optimizers.update(
            list(by_name.values()), {s: torch.ones_like(t) for s, t in optimizers.tensors.items()}
        )
        states = by_name["default"].optimizer.state.values()
        return sum(value.untyped_storage().nbytes() for state in states for value in state.values())

    assert max(held_by(Group(rank, workers)) for rank in range(workers)) <= 1.15 * held_by(Group()) / workers
