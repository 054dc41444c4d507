"""A survivor keeps its task through a regrouping, and then computes what a newly built worker would."""

import gc
import os
import threading
import weakref
from collections import Counter
from functools import cache, partial

import pytest
import tokenizers
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt
from raytrainer._worker.worker import Worker
from support.plain import assert_same_run
from support.pool import Fault
from support.tasks import Mlp, adamw, table


class Counted(Mlp):
    """Notes each construction in a file. `build` adds to the task, and `change` alters it after the 4th step."""

    def __init__(self, log=None, build=None, change=None, loss=None):
        super().__init__(adamw)
        self.net.insert(1, nn.Dropout(0.5))
        self.scale, self.change, self.loss = 1.0, change, loss
        if build:
            build(self)
        if log:
            with log.open("a") as file:
                print(os.getpid(), file=file)

    def compute_loss(self, batch):
        return super().compute_loss(batch) * self.scale * (self.loss(self) if self.loss else 1)

    def run_step(self, step):
        step.minimize(self.compute_loss)
        if self.change and step.index == 3:
            self.change(self)


@pytest.fixture
def rolled_back(fit, tmp_path):
    """Runs a task calmly, and with a kill in step 6 that goes back to step 3. Returns a survivor's builds."""

    def run(kind=Counted, **parts):
        log, task = tmp_path / "builds", partial(kind, **parts)
        train = partial(fit, train=table(120), steps=7, bitwise=True, checkpoint_every=3, snapshots=False)
        kills = [1]

        def kill(event):
            if isinstance(event, rt.events.StepEnded) and event.step == 5 and kills:
                fit.worker_group.kill_at_next_call(kills.pop())

        result = train(partial(task, log), workers=(1, 3), optimize="sharded", callbacks=[kill])
        assert [(each.step, each.steps_replayed) for each in result.recoveries] == [(3, 2)]
        assert_same_run(result, train(task), task, tolerance=0)
        return max(Counter(log.read_text().split()).values())

    return run


def a_closure(task):
    factor = [1.0]
    task.factor = lambda: factor


def a_cache(task):
    task.register_buffer("cache", torch.ones(()), persistent=False)


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return made


def transformers_tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer())


PUT_BACK = {
    "nothing": {},
    "a number": {"change": lambda task: setattr(task, "scale", 3.0)},
    "a new attribute": {
        "change": lambda task: setattr(task, "more", 2),
        "loss": lambda task: getattr(task, "more", 1),
    },
    "a mode": {"change": lambda task: task.net[1].eval()},
    "requires_grad": {"change": lambda task: task.net[0].requires_grad_(False)},
    "a swapped module": {"change": lambda task: task.net.__setitem__(2, nn.ReLU())},
    "a forward hook": {"change": lambda task: task.net.register_forward_hook(lambda _, __, out: 2 * out)},
    "an assigned cache": {
        "build": a_cache,
        "change": lambda task: setattr(task, "cache", task.cache + 1),
        "loss": lambda task: task.cache,
    },
    "a compiled model": {"build": lambda task: task.net.compile(backend="eager")},
    "a compiled wrapper": {
        "build": lambda task: setattr(task, "net", torch.compile(task.net, backend="eager"))
    },
    "a CSR buffer": {
        "build": lambda task: task.register_buffer("graph", torch.eye(3).to_sparse_csr(), persistent=False)
    },
    "an LSTM": {"build": lambda task: setattr(task, "lstm", nn.LSTM(2, 2))},
    "activation checkpointing": {
        "build": lambda task: setattr(task, "wrap", partial(checkpoint, use_reentrant=False)),
        "loss": lambda task: task.wrap(torch.square, task.net[0].bias).sum(),
    },
    "new .data": {"change": lambda task: setattr(task.net[0].bias, "data", task.net[0].bias.data.clamp(0))},
    "a tokenizer that transformers pads": {
        "build": lambda task: setattr(task, "tokenize", transformers_tokenizer()),
        "loss": lambda task: len(task.tokenize("a a a", truncation=True, max_length=2).input_ids),
    },
    "a lazy module": {"build": lambda task: task.net.append(nn.LazyLinear(3))},
}
REBUILT = {
    "a long list": {
        "build": lambda task: setattr(task, "factors", [1.0] * 100),
        "change": lambda task: task.factors.__setitem__(-1, 3.0),
        "loss": lambda task: task.factors[-1],
    },
    "a closure": {
        "build": a_closure,
        "change": lambda task: task.factor().append(3.0),
        "loss": lambda task: task.factor()[-1],
    },
    "a cache written through .data": {
        "build": a_cache,
        "change": lambda task: task.cache.data.add_(1),
        "loss": lambda task: task.cache,
    },
    "a compiled copy that isn't a submodule": {
        "build": lambda task: setattr(task, "copies", [torch.compile(nn.Linear(1, 1), backend="eager")]),
        "change": lambda task: task.copies[0].bias.data.add_(1),
        "loss": lambda task: 2 + task.copies[0].bias.item(),
    },
    "a tokenizer's own truncation": {
        "build": lambda task: setattr(task, "tokenizer", tokenizer()),
        "change": lambda task: task.tokenizer.enable_truncation(2),
        "loss": lambda task: len(task.tokenizer.encode("a a a")),
    },
    "a gradient hook": {"change": lambda task: task.net[0].weight.register_hook(torch.neg)},
    "an object that can't be read": {"build": lambda task: setattr(task, "lock", threading.Lock())},
}


@pytest.mark.parametrize("case", PUT_BACK)
def test_what_was_assigned_since_the_saved_step_is_put_back_without_a_new_build(rolled_back, case):
    assert rolled_back(**PUT_BACK[case]) == 1


@pytest.mark.parametrize("case", REBUILT)
def test_what_may_have_changed_in_place_takes_a_new_build(rolled_back, caplog, case):
    assert rolled_back(**REBUILT[case]) == 2
    assert caplog.text.count("the task must be built again") == 1


class WithCachedMethod(Counted):
    @cache  # noqa: B019
    def factors(self):
        return [1.0]


def test_a_methods_cache_takes_a_new_build(rolled_back):
    parts = {"change": lambda task: task.factors().append(3.0), "loss": lambda task: task.factors()[-1]}
    assert rolled_back(WithCachedMethod, **parts) == 2


def test_an_optimizer_that_is_made_from_the_initial_weights_sees_them_again(rolled_back):
    class Anchored(Counted):
        def configure_optimizers(self, total_steps):
            self.anchor = self.net[0].weight.detach().clone()
            return super().configure_optimizers(total_steps)

    assert rolled_back(Anchored, loss=lambda task: 1 + (task.net[0].weight - task.anchor).square().sum()) == 2


def test_an_optimizer_that_only_sizes_its_state_by_the_weights_takes_no_new_build(rolled_back):
    assert rolled_back(build=lambda task: setattr(task, "optimizer", torch.optim.Adagrad)) == 1


def test_going_back_to_step_0_starts_from_the_constructors_weights(fit):
    train = partial(fit, Counted, table(), bitwise=True)
    result = train(workers=(1, 3), snapshots=False, faults=[Fault(6, "kill", (1,))])
    assert [(each.step, each.steps_replayed) for each in result.recoveries] == [(0, 3)]
    assert_same_run(result, train(), Counted, tolerance=0)


def test_a_new_build_frees_a_compiled_models_weights_first(fit, pool):
    class Compiled(Mlp):
        def __init__(self):
            earlier = vars(Worker).get("weights_built", [])
            assert [weight() for weight in earlier] == [None] * len(earlier)
            super().__init__()
            self.net.compile(backend="eager")
            self.lock = threading.Lock()
            Worker.weights_built = [*earlier, weakref.ref(self.net[0].weight)]

    try:
        pool.ask({0: lambda _: gc.disable()})
        fit(Compiled, table(), workers=(1, 2), faults=[Fault(5, "drain", (1,))])
        assert fit.worker_group.inspect(lambda _: len(Worker.weights_built)) == [2]
    finally:
        pool.replace(0)
