"""Each kind of state that an optimizer can hold survives a resume and a change of workers, or the user is told."""

from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import raytrainer as rt
from support.blocks import Blocks
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop, tensors, weights
from support.pool import Fault
from support.tasks import Mlp, table


class Custom(optim.Optimizer):
    shard_by = "tensor"

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            self.begin(group)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, self.state[parameter], group)

    def begin(self, group):
        pass

    def update(self, parameter, state, group):
        parameter -= group["lr"] * parameter.grad


class CountsInGroups(Custom):
    def begin(self, group):
        group["step"] = group.get("step", 0) + 1

    def update(self, parameter, state, group):
        parameter -= group["lr"] / group["step"] * parameter.grad


class CountsOnItself(Custom):
    calls = 0

    def begin(self, group):
        self.calls += 1

    def update(self, parameter, state, group):
        parameter -= group["lr"] / self.calls * parameter.grad


class HoldsOtherTypes(Custom):
    """All that torch's `load_state_dict` would round, garble or fail on."""

    def update(self, parameter, state, group):
        if not state:
            state.update(signs=torch.zeros_like(parameter, dtype=torch.int8), kind="sign", norms=np.zeros(1))
            state.update(recent=deque(maxlen=2), halves=[torch.zeros(1, dtype=torch.float16)])
        state["signs"] += parameter.grad.sign().to(torch.int8)
        state["norms"] += parameter.grad.norm().item()
        state["recent"].append(parameter.grad.clone())
        state["halves"][0] += 0.1
        direction = getattr(state["signs"] >> 1, state["kind"])() * state["halves"][0].item() + sum(
            state["recent"]
        )
        parameter -= group["lr"] / (1 + state["norms"][0]) * direction


class Wrapping(optim.Optimizer):
    """Its state is that of the optimizer inside it, as in Lookahead and SAM."""

    shard_by = "tensor"

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.01)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class TwoHeads(Mlp):
    """Most workers own only tensors that get no gradient in most steps."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.rare = nn.Linear(5, 300)

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        return loss + self.rare(batch["x"]).square().mean() if batch["id"][0] // 12 % 3 == 2 else loss


@pytest.mark.parametrize("optimizer", [CountsInGroups, CountsOnItself, HoldsOtherTypes, Wrapping])
def test_state_of_any_kind_gives_the_same_bits_through_resizes(fit, optimizer, caplog):
    run = partial(fit, task := partial(TwoHeads, optimizer), table(), bitwise=True)
    interrupted(run, 3, workers=2, name="run")
    interrupted(run, 7, workers=3, optimize="main", name="run")
    assert_same_run(result := run(workers=4, name="run"), run(), task, tolerance=0)
    assert_matches_plain(result, task, plain_loop(task, table()))
    assert "attribute" not in caplog.text


def test_a_new_rate_leaves_the_optimizers_own_counters(fit):
    def fork(optimizer):
        begun = fit(partial(Mlp, optimizer), table(), steps=4)
        task = partial(Mlp, partial(optimizer, lr=0.2))
        return weights(
            task,
            fit(task, table(), steps=8, resume_from=begun.checkpoint, allow_changes="optimizer").checkpoint,
        )

    torch.testing.assert_close(fork(CountsInGroups), fork(CountsOnItself), atol=0, rtol=0)


class MasterCopy(Custom):
    shard_by = "element"

    def update(self, parameter, state, group):
        state.setdefault("master", parameter.float()).sub_(parameter.grad.float(), alpha=group["lr"])
        parameter.copy_(state["master"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_float32_copy_of_a_bfloat16_weight_is_not_rounded_by_a_resume(fit, workers):
    class Tiny(rt.Task):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))

        def compute_loss(self, batch):
            return self.weight.sum()

        def configure_optimizers(self, total_steps):
            return MasterCopy(self.parameters(), lr=0.001)

    run = partial(fit, Tiny, table(1200), steps=100, name="run")
    interrupted(run, 10)
    assert (
        rt.load(Tiny, run(workers=workers).checkpoint).weight.tolist()
        == [torch.tensor(0.9).bfloat16().item()] * 4
    )


class CountsWhatItUpdates(Custom):
    def update(self, parameter, state, group):
        group["elements"] = group.get("elements", 0) + parameter.numel()
        parameter -= 10 / group["elements"] * parameter.grad


class ListsByElement(HoldsOtherTypes):
    shard_by = "element"


@pytest.mark.parametrize(
    ("optimizer", "message", "remedy"),
    [
        (
            CountsWhatItUpdates,
            r"depend on which tensors a worker updates. Use Cluster\(optimize='main'\)",
            {},
        ),
        (
            ListsByElement,
            "its state '.*' is neither one number nor shaped like the parameter",
            {"shard_by": "tensor"},
        ),
    ],
)
def test_a_false_declaration_is_refused_in_step_1_and_its_remedy_works(fit, optimizer, message, remedy):
    events = []
    with pytest.raises(rt.TaskError, match=message):
        fit(partial(Mlp, optimizer), table(), workers=2, callbacks=[events.append])
    assert events[-1].step == 0
    task = partial(Mlp, type("Remedied", (optimizer,), remedy))
    result = fit(task, table(), workers=2, optimize="sharded" if remedy else "main")
    assert_matches_plain(result, task, plain_loop(task, table()))


def test_an_attribute_that_cannot_be_saved_gets_one_warning(fit, caplog):
    class Listing(Custom):
        def begin(self, group):
            vars(self).setdefault("rates", []).append(group["lr"])

    fit(partial(Mlp, Listing), table(), workers=2)
    (message,) = caplog.messages
    assert message.startswith("Listing changes its attribute rates, which is not saved")


class Growing(rt.Task):
    def __init__(self, late_group):
        super().__init__()
        self.a, self.b = (
            nn.Parameter(torch.zeros(())),
            nn.Parameter(torch.zeros(()), requires_grad=late_group),
        )
        self.late_group = late_group

    def compute_loss(self, batch):
        return self.a + self.b

    def configure_optimizers(self, total_steps):
        self.sgd = optim.SGD([self.a] if self.late_group else [self.a, self.b], 0.1)
        return self.sgd

    def run_step(self, step):
        if step.index == 1:
            self.sgd.add_param_group({"params": [self.b]}) if self.late_group else self.b.requires_grad_()
        super().run_step(step)


def test_a_late_parameter_group_is_refused_and_the_remedy_works(fit):
    with pytest.raises(rt.TaskError, match=r"add_param_group.*requires_grad=False"):
        fit(partial(Growing, True), table(), steps=4)
    result = fit(partial(Growing, False), table(), steps=4, workers=2)
    assert rt.load(partial(Growing, False), result.checkpoint).b.item() == pytest.approx(-0.3)


class ScheduleFree(Custom):
    """It takes gradients between its average and its last iterate, and `eval()` moves to the average."""

    shard_by = "element"

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.3)
        self.param_groups[0].update(training=False, k=0)

    def begin(self, group):
        assert group["training"]
        group["k"] += 1

    def update(self, parameter, state, group):
        iterate = state.setdefault("z", parameter.clone())
        parameter.lerp_(iterate, 1 / group["k"]).add_(
            parameter.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["k"]) - 1)
        )
        iterate.sub_(parameter.grad, alpha=group["lr"])

    def train(self):
        self._move(True, 1 - 0.9)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, training, weight):
        (group,) = self.param_groups
        for parameter in group["params"] if group["training"] != training else ():
            if "z" in self.state[parameter]:
                parameter.lerp_(self.state[parameter]["z"], weight)
        group["training"] = training


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_schedule_free_optimizers_evaluation_weights_are_validated_and_saved(fit, bitwise):
    task, optimizers = partial(Mlp, ScheduleFree), []

    def in_training_mode(parameters):
        optimizers.append(ScheduleFree(parameters))
        optimizers[0].train()
        return optimizers[0]

    plain = plain_loop(partial(Mlp, in_training_mode), table())
    optimizers[0].eval()
    run = partial(fit, task, table(), table(9), bitwise=bitwise)
    interrupted(run, 3, workers=2, name="run")
    interrupted(run, 7, workers=4, optimize="main", name="run")
    result = run(workers=(1, 3), name="run", faults=[Fault(3, "drain", (0,))])
    assert result.recoveries
    assert_matches_plain(result, task, plain)
    assert result.metrics["valid/loss"] == pytest.approx(plain.task.compute_loss(tensors(table(9))).item())
    assert_same_run(result, run(), task, tolerance=0 if bitwise else 1e-9)


class Functional(rt.Task):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer, self.table = optimizer, nn.Parameter(torch.linspace(-1, 1, 51).view(17, 3).clone())

    def compute_loss(self, batch):
        return F.cross_entropy(F.embedding(batch["id"] % 17, self.table, sparse=True), batch["y"])

    def configure_optimizers(self, total_steps):
        return self.optimizer(self.parameters(), lr=0.1)


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.Adagrad, optim.SGD])
@pytest.mark.parametrize("workers", [0, 3])
def test_a_functional_sparse_embedding_matches(fit, optimizer, workers):
    task = partial(Functional, optimizer)
    assert_matches_plain(fit(task, table(), workers=workers), task, plain_loop(task, table()))


def test_an_optimizer_that_fails_without_gradients_or_keeps_diagnostics_is_still_sharded(fit, caplog):
    class Foreach(Custom):
        @torch.no_grad()
        def step(self):
            parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
            torch._foreach_add_(parameters, [p.grad for p in parameters], alpha=-0.05)
            self.last_norm = parameters[0].grad.norm().item()

    task = partial(TwoHeads, Foreach)
    assert_matches_plain(fit(task, table(), workers=4), task, plain_loop(task, table()))
    (message,) = caplog.messages
    assert "its attributes depend on which tensors" in message


def test_a_schedule_free_optimizer_validates_and_resumes_fully_sharded(fit):
    arguments = (task := partial(Blocks, ScheduleFree, depth=1)), table(26), table(8, seed=1)
    sharded = partial(fit, optimize="fully_sharded", name="run")
    interrupted(sharded, 4, *arguments, workers=3)
    assert_same_run(sharded(*arguments, workers=2), fit(*arguments), task, tolerance=1e-7)


@pytest.mark.parametrize("optimize", ["sharded", "fully_sharded"])
def test_an_optimizer_may_assign_to_the_data_of_a_slice(fit, optimize):
    class Assigns(Custom):
        shard_by = "element"

        def update(self, parameter, state, group):
            parameter.data = parameter.data - group["lr"] * parameter.grad

    task = partial(Blocks, Assigns, depth=1)
    assert_matches_plain(
        fit(task, table(24), workers=2, optimize=optimize), task, plain_loop(task, table(24))
    )
