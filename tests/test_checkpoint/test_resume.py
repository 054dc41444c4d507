"""The same name goes on where it stopped, or says why it can't."""

import shutil
import signal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.optim import lr_scheduler

import raytrainer as rt
from support.plain import (
    assert_matches_plain,
    assert_same_run,
    curve,
    interrupted,
    plain_loop,
    signal_at,
    weights,
)
from support.processes import wait_until
from support.tasks import Mlp, Noisy, adamw, table


@pytest.fixture
def noisy(fit):
    return partial(fit, Noisy, table(), table(20, seed=1), shuffle=True, epochs=3, log_every=2)


def test_stopped_mid_epoch_on_2_sharded_and_resumed_on_3_main_it_matches_the_uninterrupted_run(noisy):
    stopped = interrupted(noisy, 7, workers=2, optimize="sharded", name="run")
    assert (stopped.steps, stopped.epochs, stopped.reason) == (7, 1, "interrupted by SIGTERM")
    assert_same_run(noisy(workers=3, optimize="main", name="run"), noisy(workers=0), Noisy)


def test_resumes_twice_in_an_epoch_and_at_its_very_end_match_at_any_size(noisy):
    for step, workers, optimize in [(1, 4, "sharded"), (3, 3, "main"), (5, 1, "sharded"), (11, 0, "main")]:
        assert interrupted(noisy, step, workers=workers, optimize=optimize, name="run").steps == step
    assert_same_run(noisy(workers=2, name="run"), noisy(workers=0), Noisy)


def test_a_resume_at_the_same_size_gives_identical_bits(noisy):
    torch.set_default_dtype(torch.float32)
    interrupted(noisy, 8, workers=2, name="run")
    assert_same_run(noisy(workers=2, name="run"), noisy(workers=2), Noisy, tolerance=0)


SCHEDULES = {
    "multistep": lambda o, n: lr_scheduler.MultiStepLR(o, [6]),
    "lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 - step / n),
    "cyclic": lambda o, n: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "restarts": lambda o, n: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    "sequential": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=5), lr_scheduler.CosineAnnealingLR(o, n - 5)], [5]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_goes_on_from_where_it_was(fit, schedule):
    task = partial(Mlp, schedule=SCHEDULES[schedule])
    interrupted(fit, 4, task, table(), name="run")
    result, plain = fit(task, table(), name="run", workers=2), plain_loop(task, table())
    assert curve(result, "train/lr") == pytest.approx(plain.rates, abs=1e-15)
    assert_matches_plain(result, task, plain)


def test_a_finished_run_trains_nothing_and_returns_its_result(noisy):
    first, events = noisy(name="run"), []
    assert noisy(name="run", workers=2, callbacks=[events.append]) == first
    assert [type(event).__name__ for event in events] == ["RunStarted", "RunEnded"]


def test_a_run_without_a_name_is_a_new_run(fit):
    assert fit(Mlp, table()).checkpoint != fit(Mlp, table()).checkpoint
    assert len(list(fit.storage.iterdir())) == 2


def test_a_run_may_grow(fit):
    task = partial(Mlp, adamw, SCHEDULES["multistep"])
    fit(task, table(), name="run", epochs=1)
    assert_matches_plain(fit(task, table(), name="run", epochs=3), task, plain_loop(task, table(), epochs=3))


@pytest.mark.parametrize(
    "schedule", [lr_scheduler.CosineAnnealingLR, SCHEDULES["lambda"], SCHEDULES["sequential"]]
)
def test_a_run_whose_schedule_was_built_from_its_length_grows_only_on_request(fit, schedule):
    task = partial(Mlp, schedule=schedule)
    fit(task, table(), name="run", epochs=2)
    with pytest.raises(rt.ConfigError, match="schedule was built from the old number of steps"):
        fit(task, table(), name="run", epochs=3)
    result = fit(task, table(), name="run", epochs=3, allow_changes=["optimizer"])
    assert curve(result, "train/lr")[10:] == pytest.approx(plain_loop(task, table(), epochs=3).rates[10:])


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def relabelled(data):
    labels = data["y"].to_pylist()
    labels[31] = (labels[31] + 1) % 3
    return data.set_column(2, "y", pa.array(labels))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"batch_size": 6}, r"plan.batch_size: was 12, is now 6(.|\n)*allow_changes=\[.*'plan.batch_size'"),
        ({"seed": 1}, "plan.seed: was 0, is now 1"),
        ({"epochs": 1}, "plan.epochs: was 2, is now 1"),
        ({"params": {"size": "large"}}, "params.size: was small, is now large"),
        ({"params": {}}, "params.size: is gone"),
        ({"make_task": partial(Noisy, lr=0.5)}, "max_lr was 0.02, is now 0.5"),
        ({"make_task": partial(Noisy, dropout=0.5)}, "model.net.3: p was 0.3, is now 0.5"),
        ({"make_task": Mlp}, r"model.net.0.bias: is new|model.net.1.weight: is gone"),
        ({"train": relabelled(table())}, "data.train: values of y was"),
        ({"train": table()[:49]}, "data.train: rows was 50, is now 49"),
        ({"valid": table(9, seed=2)}, "data.valid: values of x was"),
    ],
)
def test_a_change_under_the_same_name_is_refused_shown_and_harms_nothing(fit, change, shown):
    run = partial(fit, make_task=Noisy, train=table(), valid=table(9), name="run", params={"size": "small"})
    interrupted(run, 3)
    before = stored(fit.storage)
    with pytest.raises(rt.ConfigError, match=shown):
        run(**change)
    assert stored(fit.storage) == before


def test_the_same_rows_in_other_files_are_the_same_data(fit, tmp_path):
    interrupted(fit, 3, Mlp, table(), name="run")
    pq.write_table(table()[:7], tmp_path / "a.parquet")
    pq.write_table(table()[7:], tmp_path / "b.parquet")
    assert_matches_plain(fit(Mlp, tmp_path / "*.parquet", name="run"), Mlp, plain_loop(Mlp, table()))


def test_an_accepted_new_rate_is_the_one_that_is_used(fit):
    interrupted(fit, 3, Mlp, table(), name="run")
    slower = partial(Mlp, partial(torch.optim.SGD, lr=0.001, momentum=0.9, weight_decay=0.01))
    assert (
        curve(fit(slower, table(), name="run", allow_changes="optimizer"), "train/lr")
        == [0.1] * 3 + [0.001] * 7
    )


def test_accepted_new_data_that_ends_before_the_position_starts_the_next_epoch(fit):
    interrupted(fit, 3, Mlp, table(), name="run")
    result = fit(Mlp, table(24), name="run", allow_changes=["data"])
    assert (result.steps, result.epochs) == (5, 2)


def test_an_accepted_new_model_keeps_the_weights_that_still_fit(fit):
    def wider_head():
        task = Mlp(partial(torch.optim.SGD, lr=0, momentum=0.9))
        task.net[2] = torch.nn.Linear(16, 4)
        return task

    before = weights(Mlp, interrupted(fit, 3, Mlp, table(), name="run").checkpoint)
    result = fit(wider_head, table(), name="run", workers=2, allow_changes=["model", "optimizer"])
    assert torch.equal(weights(wider_head, result.checkpoint)["net.0.weight"], before["net.0.weight"])


def test_a_copied_checkpoint_stands_in_for_lost_storage(fit, noisy, tmp_path):
    shutil.copytree(interrupted(noisy, 3, name="run").checkpoint, tmp_path / "copy")
    shutil.rmtree(fit.storage)
    interrupted(noisy, 9, name="run", resume_from=tmp_path / "copy", workers=2)
    events = []
    result = noisy(name="run", resume_from=tmp_path / "copy", callbacks=[events.append])
    assert events[0].step == 9
    assert_same_run(result, noisy(), Noisy)


def test_initial_weights_start_a_new_run(fit):
    first = fit(Mlp, table())
    result = fit(Mlp, table(), initial_weights=first.checkpoint, workers=2)
    assert_matches_plain(result, Mlp, plain_loop(lambda: rt.load(Mlp, first.checkpoint), table()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_one_checkpoint_says_how_to_resume_and_gives_the_handler_back(fit, capsys, number):
    handler = signal.getsignal(number)
    with pytest.raises(rt.Interrupted) as stopped:
        fit(Mlp, table(), callbacks=[signal_at(3, number)])
    (checkpoint,) = fit.storage.glob("*/checkpoints/*")
    assert (stopped.value.code, stopped.value.result.checkpoint) == (75, str(checkpoint))
    assert f"--run.name {checkpoint.parent.parent.name}" in capsys.readouterr().out
    assert signal.getsignal(number) is handler


def test_a_signal_is_answered_while_a_validation_goes_on(fit, caplog):
    class SlowToValidate(Mlp):
        def compute_loss(self, batch):
            if not self.training and not caplog.text:
                signal.raise_signal(signal.SIGINT)
                wait_until(lambda: caplog.text, "an answer", seconds=10)
            return super().compute_loss(batch)

    with pytest.raises(rt.Interrupted):
        fit(SlowToValidate, table(), table())
    assert caplog.messages == [
        "Got SIGINT: stopping, and saving any new steps first. Another ends the run at once."
    ]


def test_a_second_ctrl_c_ends_the_run_without_saving(fit):
    with pytest.raises(KeyboardInterrupt):
        fit(Mlp, table(), callbacks=[signal_at(3, signal.SIGINT), signal_at(3, signal.SIGINT)])
    assert list(fit.storage.glob("*/checkpoints/*")) == []


def test_initial_weights_fill_what_fits_only_on_request(fit):
    def with_a_new_head():
        task = Mlp(partial(torch.optim.SGD, lr=0))
        task.net[2] = torch.nn.Linear(16, 4)
        return task

    first = fit(Mlp, table()).checkpoint
    with pytest.raises(rt.CheckpointError, match=r"allow_changes=\['model'\]"):
        fit(with_a_new_head, table(), initial_weights=first)
    tuned = fit(with_a_new_head, table(), initial_weights=first, allow_changes=["model"]).checkpoint
    assert torch.equal(weights(with_a_new_head, tuned)["net.0.weight"], weights(Mlp, first)["net.0.weight"])
