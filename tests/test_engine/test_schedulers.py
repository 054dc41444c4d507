"""Schedulers tick by step or by epoch, through resumes and forks, and `step.epoch` counts finished epochs."""

from functools import partial

import pytest
from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR, ReduceLROnPlateau, StepLR

import raytrainer as rt
from support.plain import curve, interrupted
from support.pool import Fault
from support.tasks import Mlp, table


class Scheduled(Mlp):
    def __init__(self, schedule, *interval, lr=0.1):
        super().__init__()
        self.schedule, self.interval, self.lr = schedule, interval, lr

    def configure_optimizers(self, total_steps):
        optimizer = optim.SGD(self.parameters(), self.lr)
        return optimizer, self.schedule(optimizer), *self.interval

    def validation_step(self, batch):
        return {"loss": 1.0, "other": 2.0}


def halving(optimizer):
    return StepLR(optimizer, 1, 0.5)


def by_epoch(*rates):
    return pytest.approx([rate for rate in rates for _ in range(5)])


def test_a_scheduler_ticks_by_epoch_through_resumes_a_kill_and_a_longer_run(fit, caplog):
    run = partial(fit, partial(Scheduled, halving, "epoch"), table(), name="run", epochs=3)
    interrupted(run, 5, workers=2)
    interrupted(run, 7, workers=3, optimize="main")
    assert run(workers=(1, 2), faults=[Fault(9, "kill", (0,))]).recoveries
    assert curve(run(epochs=4), "train/lr") == by_epoch(0.1, 0.05, 0.025, 0.0125)
    assert "ticks after every step" not in caplog.text


def test_step_epoch_counts_finished_epochs(fit):
    class Telling(Mlp):
        def run_step(self, step):
            step.minimize(lambda batch: {"loss": self.compute_loss(batch), "epoch": step.epoch})

    interrupted(fit, 7, Telling, table(), epochs=3, name="run")
    assert curve(fit(Telling, table(), epochs=3, name="run", workers=2), "train/epoch") == by_epoch(0, 1, 2)


def test_another_interval_is_a_change_and_goes_on_as_if_from_the_start(fit):
    interrupted(fit, 7, partial(Scheduled, halving, "step"), table(), epochs=3, name="run")
    run = partial(fit, partial(Scheduled, halving, "epoch"), table(), epochs=3, name="run")
    with pytest.raises(rt.ConfigError, match="scheduler_interval: is new: epoch"):
        run()
    assert curve(run(allow_changes="optimizer"), "train/lr")[7:] == pytest.approx([0.05] * 3 + [0.025] * 5)


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        (lambda optimizer: StepLR(optimizer, 2, 0.1), {"steps": 54}),
        (lambda optimizer: LambdaLR(optimizer, lambda epoch: 0.3**epoch), {"epochs": 10}),
        (lambda optimizer: MultiStepLR(optimizer, [2, 4]), {"epochs": 5}),
        (lambda optimizer: CosineAnnealingLR(optimizer, 5), {"epochs": 5}),
    ],
)
def test_a_schedule_that_was_meant_for_epochs_gets_one_early_warning(fit, caplog, schedule, settings):
    interrupted(fit, 8, partial(Scheduled, schedule), table(), **settings)
    (message,) = [each for each in caplog.messages if "SIGTERM" not in each]
    assert 'return (optimizer, scheduler, "epoch")' in message


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: CosineAnnealingLR(o, 20),
        lambda o: StepLR(o, 1, 0.999),
        lambda o: LambdaLR(o, lambda n: n / 20),
    ],
)
def test_a_schedule_that_spans_the_run_gets_no_warning(fit, caplog, schedule):
    fit(partial(Scheduled, schedule), table(), epochs=4)
    assert caplog.messages == []


class Counted:
    """A scheduler whose `step` must be told the count."""

    def __init__(self, optimizer):
        self.optimizer, self.base = optimizer, optimizer.param_groups[0]["lr"]

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = self.base / (1 + epoch)

    def state_dict(self):
        return {"base": self.base}

    def load_state_dict(self, state):
        self.base = state["base"]


class LikeTimms(Counted):
    def __init__(self, optimizer, t_in_epochs):
        super().__init__(optimizer)
        self.t_in_epochs = t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            super().step(epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            super().step(num_updates)


@pytest.mark.parametrize("t_in_epochs", [False, True])
def test_a_scheduler_with_timms_methods_hears_of_updates_and_epochs(fit, t_in_epochs):
    run = partial(fit, partial(Scheduled, partial(LikeTimms, t_in_epochs=t_in_epochs)), table(), name="run")
    interrupted(run, 7)
    expected = by_epoch(0.1, 0.05) if t_in_epochs else pytest.approx([0.1 / n for n in range(1, 11)])
    assert curve(run(workers=2), "train/lr") == expected


def test_another_scheduler_that_needs_arguments_is_refused_before_step_1_and_the_remedy_works(fit):
    events = []
    with pytest.raises(rt.TaskError, match=r"Counted.step can't be called without arguments.*LambdaLR"):
        fit(partial(Scheduled, Counted), table(), callbacks=[events.append])
    assert events == []
    remedied = partial(Scheduled, lambda optimizer: LambdaLR(optimizer, lambda n: 1 / (1 + n)), "epoch")
    assert curve(fit(remedied, table()), "train/lr") == by_epoch(0.1, 0.05)


def test_an_unknown_interval_is_refused(fit):
    with pytest.raises(rt.TaskError, match=r"'epochs' after a scheduler.*\"epoch\" or \"step\""):
        fit(partial(Scheduled, halving, "epochs"), table())


def test_a_scheduler_that_the_task_keeps_to_itself_gets_a_warning(fit, caplog):
    class Private(Mlp):
        def configure_optimizers(self, total_steps):
            self.scheduler = halving(optimizer := optim.SGD(self.parameters(), 0.1))
            return optimizer

    fit(Private, table(), steps=1)
    assert "The scheduler scheduler is not saved" in caplog.text


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


@pytest.mark.parametrize(("validate_every", "rates"), [("1 epoch", [5e-4] * 3 + [2.5e-4]), (4, [2.5e-4] * 4)])
def test_a_fork_with_a_new_rate_keeps_the_plateaus_drops(fit, validate_every, rates):
    """The first run's last validation is off the schedule of "1 epoch", so it counts for nothing."""
    run = partial(fit, train=table(), valid=table(3), validate_every=validate_every)
    begun = run(partial(Scheduled, plateau), steps=12)
    fork = partial(Scheduled, plateau, lr=1e-3)
    forked = run(fork, steps=16, resume_from=begun.checkpoint, allow_changes="optimizer", workers=2)
    assert (
        curve(forked, "train/lr")[12:] == curve(run(fork, steps=16), "train/lr")[12:] == pytest.approx(rates)
    )


def test_a_plateau_does_not_compare_a_new_metric_with_the_old_ones_best(fit):
    run = partial(fit, partial(Scheduled, plateau), table(), table(3), name="run")
    run(epochs=1)
    result = run(epochs=4, monitor="valid/other", allow_changes="plan.validation")
    assert curve(result, "train/lr") == by_epoch(0.1, 0.1, 0.1, 0.05)
