"""Each kind of state that a task can hold survives a resume and a change of workers, or the user is told."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop, tensors, weights
from support.pool import Fault
from support.tasks import Mlp, table


def resized(fit, task, **settings):
    """A run that is resumed twice at other sizes, and loses a worker."""
    run = partial(fit, task, table(), table(9), name="run", **settings)
    interrupted(run, 3, workers=2)
    interrupted(run, 6, workers=4, optimize="main")
    result = run(workers=(1, 3), faults=[Fault(4, "kill", (0,))])
    assert result.recoveries
    return result


class Centered(Mlp):
    """Its buffer is None until the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", None)

    def compute_loss(self, batch):
        if self.center is None:
            self.center = batch["x"].mean(0)
        return super().compute_loss({**batch, "x": batch["x"] - self.center})


class Queued(Mlp):
    """Its buffer grows with each batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(1, 5))

    def compute_loss(self, batch):
        if self.training:
            self.queue = torch.cat([self.queue, batch["x"][:1]])
        return super().compute_loss({**batch, "x": batch["x"] - self.queue.mean(0)})


class Gridded(Mlp):
    def __init__(self):
        super().__init__()
        rows, columns = torch.meshgrid(torch.arange(5.0), torch.arange(5.0), indexing="ij")
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns, persistent=False)
        self.scale = nn.Parameter(torch.ones(1).expand(5), requires_grad=False)

    def compute_loss(self, batch):
        return super().compute_loss({**batch, "x": batch["x"] @ (self.rows - self.columns) * self.scale / 9})


class Graphed(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", torch.eye(5).roll(1, 0).to_sparse())
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf, 0]))

    def compute_loss(self, batch):
        return super().compute_loss({**batch, "x": (self.adjacency @ batch["x"].T).T * self.mask.exp()})


class Aliasing(Mlp):
    """Its buffer becomes a view of a weight."""

    def __init__(self):
        super().__init__()
        self.register_buffer("last_bias", torch.zeros(3))

    def compute_loss(self, batch):
        self.last_bias = self.net[2].bias.detach()[:] if self.training else self.last_bias
        return super().compute_loss(batch)


class Quantized(Mlp):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            torch.ao.quantization.QuantStub(), self.net, torch.ao.quantization.DeQuantStub()
        )
        self.net.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        torch.ao.quantization.prepare_qat(self.net, inplace=True)

    def compute_loss(self, batch):
        return super().compute_loss({**batch, "x": batch["x"].float()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", [Centered, Queued, Gridded, Graphed, Quantized])
def test_any_buffer_matches_a_plain_loop_and_survives_resizes(fit, task, caplog):
    torch.set_default_dtype(torch.float32)
    whole_batches = fit(task, table(), table(9), micro_batch_size=12, workers=2)
    assert_matches_plain(whole_batches, task, plain_loop(lambda: in_float32(task), table()), tolerance=1e-5)
    calm = fit(task, table(), table(9), bitwise=True)
    assert_same_run(resized(fit, task, bitwise=True), calm, task, tolerance=0)
    scores = rt.evaluate(task, table(9), checkpoint=calm.checkpoint, cluster=rt.Cluster(workers=0))
    assert scores["loss"] == calm.metrics["valid/loss"]
    assert "attribute" not in caplog.text


def in_float32(make_task):
    task = make_task()
    compute_loss = task.compute_loss
    vars(task)["compute_loss"] = lambda batch: compute_loss({**batch, "x": batch["x"].float()})
    return task


def test_a_buffer_that_views_a_weight_never_overwrites_it(fit):
    found = weights(Aliasing, fit(Aliasing, table(), workers=2).checkpoint)
    torch.testing.assert_close(found["net.2.bias"], plain_loop(Mlp, table()).task.net[2].bias.detach())


def test_a_buffer_of_another_size_is_still_a_misfit_if_training_did_not_resize_it(fit):
    def wider():
        task = Graphed()
        task.mask = torch.zeros(6)
        return task

    with pytest.raises(rt.CheckpointError, match="mask has shape"):
        rt.load(wider, fit(Graphed, table(), steps=1).checkpoint)


class Annealed(Mlp):
    """`run_step` changes numbers, a layer's setting and a module's mode."""

    def __init__(self):
        super().__init__()
        self.temperature = 2.0
        self.net.extend([nn.Dropout(0.1), nn.BatchNorm1d(3)])

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch["x"]) / self.temperature, batch["y"])

    def run_step(self, step):
        self.temperature *= np.exp(-0.1)
        if step.minimize(self.compute_loss).applied and step.index == 1:
            self.net[3].p = 0.4
            self.net[4].eval()


class Remembered(Mlp):
    def __init__(self):
        super().__init__()
        self.losses, self.factor = [1.0], 1.0

    def get_extra_state(self):
        return self.losses

    def set_extra_state(self, state):
        self.losses = state

    def run_step(self, step):
        self.factor *= 0.9
        self.losses.append(
            step.minimize(lambda batch: self.compute_loss(batch) * self.factor / max(self.losses)).loss
        )


@pytest.mark.parametrize("task", [Annealed, Remembered])
def test_what_run_step_changes_survives_resizes(fit, task, caplog):
    assert_same_run(resized(fit, task, bitwise=True), fit(task, table(), table(9), bitwise=True), task, 0)
    assert "attribute" not in caplog.text


def changing(in_forward=lambda task, batch: None, in_run_step=lambda task, step: None, **attributes):
    class Changing(Mlp):
        def __init__(self):
            super().__init__()
            for name, make in attributes.items():
                setattr(self, name, make())

        def compute_loss(self, batch):
            in_forward(self, batch)
            return super().compute_loss(batch)

        def run_step(self, step):
            in_run_step(self, step)
            super().run_step(step)

    return Changing


def at_step_3(change):
    return changing(in_run_step=lambda task, step: step.index == 2 and change(task))


class Averager:
    def __init__(self):
        self.copy = nn.Linear(1, 1)

    def __call__(self):
        self.copy.weight.data.mul_(0.9)


@pytest.mark.parametrize(
    ("task", "warning"),
    [
        (
            changing(lambda task, _: setattr(task, "n", task.n + 1), n=int),
            "A forward pass changes the attribute n",
        ),
        (
            changing(lambda task, _: task.seen.append(1), seen=list),
            "A forward pass changes the attribute seen",
        ),
        (
            changing(in_run_step=lambda task, _: task.ema["w"].add_(1), ema=lambda: {"w": torch.ones(1)}),
            "run_step changes the attribute ema",
        ),
        (changing(lambda task, _: task.net[0].bias.data.mul_(0.9)), "A forward pass changes net.0.bias"),
        (
            at_step_3(lambda task: setattr(task, "anchor", torch.ones(1))),
            "run_step changes the attribute anchor",
        ),
        (at_step_3(lambda task: task.net.__setitem__(1, nn.ReLU())), "The module net.1 was put in"),
        (
            changing(in_run_step=lambda task, _: task.helper(), helper=Averager),
            "run_step changes the attribute helper",
        ),
        (changing(noise=torch.Generator), "The random generator noise"),
        (changing(noise=np.random.default_rng), "The random generator noise"),
        (changing(noise=random.Random), "The random generator noise"),
    ],
)
def test_state_that_would_start_over_gets_one_warning(fit, caplog, task, warning):
    fit(task, table(48), workers=2)
    (message,) = caplog.messages
    assert message.startswith(warning)


class ActNorm(Mlp):
    """It sets a parameter from the first batch that reaches it, in the step with index `first`."""

    def __init__(self, first):
        super().__init__()
        self.first, self.shift = first, nn.Parameter(torch.zeros(5))
        self.register_buffer("is_set", torch.tensor(False))

    def compute_loss(self, batch):
        if not self.is_set and batch["id"][0] >= 12 * self.first:
            self.shift.data.copy_(batch["x"].mean(0))
            self.is_set.fill_(True)
        return super().compute_loss({**batch, "x": batch["x"] - self.shift} if self.is_set else batch)


class Counting(Mlp):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    def compute_loss(self, batch):
        self.calls += 1
        return super().compute_loss(batch) * self.calls


def renormalize(task, batch):
    if batch["id"][0] >= 24:
        F.embedding(batch["id"], task.lookup.weight, max_norm=0.1)


@pytest.mark.parametrize(
    ("task", "name", "steps"),
    [
        (partial(ActNorm, 0), "shift", 0),
        (partial(ActNorm, 2), "shift", 2),
        (Counting, "_extra_state", 0),
        (changing(renormalize, lookup=lambda: nn.Embedding(50, 5)), "lookup.weight", 2),
    ],
)
def test_a_forward_pass_whose_writes_depend_on_the_workers_is_refused_at_once(fit, task, name, steps):
    events = []
    with pytest.raises(
        rt.TaskError, match=f"A forward pass changed {name}.*use a buffer.*in the constructor"
    ):
        fit(task, table(), workers=2, callbacks=[events.append])
    assert events[-1].step == steps


def test_the_remedies_for_such_a_forward_pass_work(fit):
    class Remedied(ActNorm):
        def __init__(self):
            super().__init__(0)
            self.shift.data.copy_(tensors(table(12))["x"].mean(0))
            self.is_set.fill_(True)
            self.register_buffer("calls", torch.tensor(0))

        def compute_loss(self, batch):
            self.calls += 1
            return super().compute_loss(batch) * self.calls.item()

    assert_matches_plain(fit(Remedied, table(), workers=3), Remedied, plain_loop(Remedied, table()))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            changing(lambda task, _: task.register_buffer("late", torch.ones(1))),
            "late came.*may start as None",
        ),
        (at_step_3(lambda task: task.add_module("late", nn.Linear(1, 1))), "late.weight, late.bias came"),
        (
            at_step_3(lambda task: setattr(task.net[2], "bias", nn.Parameter(torch.ones(3)))),
            "net.2.bias was replaced",
        ),
    ],
)
def test_a_checkpoint_that_would_not_load_or_train_is_never_saved(fit, task, message):
    with pytest.raises(rt.TaskError, match=message):
        fit(task, table(), workers=2)
    assert not list(fit.storage.glob("*/checkpoints/*"))


def test_a_sparse_buffer_that_changes_is_refused(fit):
    class Rewired(Graphed):
        def compute_loss(self, batch):
            self.adjacency = self.adjacency * 2
            return super().compute_loss(batch)

    with pytest.raises(rt.TaskError, match=r"sparse buffer adjacency\. Make it dense"):
        fit(Rewired, table())


def test_a_buffer_that_validation_fills_as_a_cache_stays_filled(fit):
    class Cached(Mlp):
        def __init__(self):
            super().__init__()
            self.register_buffer("head", torch.zeros(3, 16))

        def train(self, mode=True):
            self.is_filled = False
            return super().train(mode)

        def validation_step(self, batch):
            if not self.is_filled:
                self.head.copy_(self.net[2].weight)
                self.is_filled = True
            return F.cross_entropy(
                F.linear(self.net[:2](batch["x"]), self.head, self.net[2].bias), batch["y"]
            )

    assert fit(Cached, table(), table(20), workers=2).metrics["valid/loss"] == pytest.approx(
        fit(Mlp, table(), table(20)).metrics["valid/loss"]
    )
