"""Saved work outlives an older driver, a full disk, a lost terminal, an exit from a callback and a new metric."""

import errno
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import raytrainer as rt
from raytrainer._checkpoint.attempts import Attempts
from raytrainer._checkpoint.store import RunStore
from raytrainer._core import storage
from raytrainer._driver.pacing import SnapshotPacer
from raytrainer._tracking.run_status import RunStatus
from raytrainer._worker.worker import Worker
from support.files import bytes_in
from support.plain import assert_matches_plain, assert_same_run, curve, interrupted, plain_loop, signal_at
from support.pool import Fault, PoolWorkerGroup
from support.tasks import Mlp, Noisy, adamw, table


def checkpoints(fit):
    return sorted(folder.name for folder in fit.storage.glob("run/checkpoints/*"))


@pytest.mark.parametrize("check", [1, 2, 3, 4])
def test_an_older_driver_that_wakes_after_any_check_of_its_claim_deletes_nothing_of_the_newer(
    fit, monkeypatch, check
):
    check_claim, checks, newer = Attempts.check_claim, [], []
    run = partial(fit, Mlp, table(), table(9), name="run", epochs=4, keep_last=1)

    def pausing(store):
        check_claim(store)
        checks.append(store)
        if len(checks) == check:
            newer.append(run())

    monkeypatch.setattr(Attempts, "check_claim", pausing)
    with pytest.raises(rt.CheckpointError, match="A newer driver has taken over"):
        run(workers=2)
    assert_same_run(newer[0], run(name="calm"), Mlp)
    assert run() == newer[0]


def test_a_driver_removes_the_probes_of_earlier_attempts_only(tmp_path):
    killed, running, starting = (RunStore(storage.Location.parse(tmp_path)) for _ in range(3))
    for store in (killed, running, starting):
        (store.probe.folder / "driver").write(b"")
    killed.attempts.claim(), running.attempts.claim()
    running.remove_leftovers()
    assert [store.probe.folder.exists() for store in (killed, running, starting)] == [False, True, True]


def test_a_checkpoint_that_is_committed_just_before_a_takeover_is_the_one_resumed(fit, monkeypatch):
    run = partial(fit, Mlp, table(), name="run", checkpoint_every=2)
    manifest = Path(interrupted(run, 5).checkpoint, "manifest.json")
    content, claim, events = manifest.read_bytes(), Attempts.claim, []
    manifest.unlink()
    monkeypatch.setattr(Attempts, "claim", lambda store: (manifest.write_bytes(content), claim(store))[1])
    run(steps=6, epochs=2, allow_changes="plan", callbacks=[events.append])
    assert events[0].step == 5


def test_failed_saves_leave_nothing_behind_so_that_freed_room_is_enough(fit, monkeypatch):
    """The disk is simulated: it takes as much of a write as fits, and then fails."""
    write = storage.Location._write_once

    def used():
        return sum(file.stat().st_size for file in fit.storage.glob("run/checkpoints/*/*"))

    def on_a_small_disk(location, content):
        content = bytes_in(content)
        fits = len(content) if "checkpoints" not in location.path else max(0, room - used())
        write(location, content[:fits])
        if fits < len(content):
            raise OSError(errno.ENOSPC, "No space left on device")

    run = partial(fit, task := partial(Mlp, adamw, width=400), table(), name="run", keep_last=1)
    interrupted(run, 3)
    (first,), size = checkpoints(fit), used()
    monkeypatch.setattr(storage, "_RETRY_DELAYS", ())
    monkeypatch.setattr(storage.Location, "_write_once", on_a_small_disk)
    for free in (size // 2, size - 500):  # it fails in a worker's part, and then in the driver's files
        room = size + free
        with pytest.raises(rt.CheckpointError, match="No space left"):
            run()
        assert checkpoints(fit) == [first]

    leftover = fit.storage / "run" / "checkpoints" / "step-00000005-2.0123abcd-1"
    leftover.mkdir()
    (leftover / "part-00000.safetensors").write_bytes(bytes(size // 2))  # as a killed driver leaves it
    room = size * 9 // 4
    assert_matches_plain(run(), task, plain_loop(task, table()))


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_too_few_survivors_write_the_parts_that_they_hold_without_loading_them(fit, monkeypatch, optimize):
    each, loads, saved = PoolWorkerGroup.each, [], {}

    def noting(worker_group, method, *args):
        loads.append(method is Worker.load_snapshot)
        return each(worker_group, method, *args)

    def look(event):
        if isinstance(event, rt.events.CheckpointSaved):
            saved[event.step] = len(list(Path(event.path).glob("part-*")))

    monkeypatch.setattr(PoolWorkerGroup, "each", noting)
    monkeypatch.setattr(SnapshotPacer, "is_due", lambda _: True)
    run = partial(fit, Noisy, table(), bitwise=True, checkpoint_every=100)
    result = run(workers=3, optimize=optimize, faults=[Fault(9, "kill", (0,))], callbacks=[look])
    assert (saved, any(loads), result.recoveries[0].step) == ({3: 3, 10: 3}, False, 3)
    assert_same_run(result, run(), Noisy, tolerance=0)


HANG_UP = """
import sys, time, raytrainer as rt
from support.files import bytes_in
from support.tasks import Mlp, table

class Slow(Mlp):
    def run_step(self, step):
        time.sleep(0.01)
        super().run_step(step)

open(sys.argv[2]).close()  # which makes it this session's terminal
run = rt.Run(name="run", storage=sys.argv[1], track=False, checkpoint_every=10**6)
rt.fit(Slow, table(), table(3), plan=rt.Plan(batch_size=25, steps=10**6), cluster=rt.Cluster(workers=0), run=run)
"""


def test_a_terminal_that_hangs_up_saves_the_run(tmp_path):
    terminal, device = pty.openpty()
    command = [sys.executable, "-c", HANG_UP, tmp_path, os.ttyname(device)]
    with subprocess.Popen(command, stdout=device, stderr=device, start_new_session=True) as driver:
        try:
            os.close(device)
            shown = b""
            while b"valid/loss" not in shown:
                shown += os.read(terminal, 1000)
            os.close(terminal)
            driver.wait(60)
        finally:
            driver.kill()
    store = RunStore(storage.Location.parse(tmp_path / "run"))
    run_status = RunStatus.read(store)
    assert (run_status.status, run_status.reason) == ("interrupted", "interrupted by SIGHUP")
    assert store.newest().manifest["step"] == run_status.step > 0


def test_under_nohup_a_hangup_changes_nothing(fit):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(Mlp, table(), callbacks=[signal_at(3, signal.SIGHUP)]).reason == "completed"
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("step", "status"), [(5, "interrupted"), (10, "finished")])
def test_an_exit_from_a_callback_waits_for_the_save(fit, step, status):
    def leave(event):
        events.append(event)
        if isinstance(event, rt.events.Validated) and event.step == step:
            sys.exit(7)

    events, run = [], partial(fit, Mlp, table(), table(9), name="run", checkpoint_every=100)
    with pytest.raises(SystemExit) as exit:
        run(callbacks=[leave])
    store = RunStore(storage.Location.parse(fit.storage / "run"))
    assert (exit.value.code, type(events[-1])) == (7, rt.events.Validated)
    assert (store.newest().manifest["step"], RunStatus.read(store).status) == (step, status)
    assert_same_run(run(), run(name="calm"), Mlp)


def test_a_saved_checkpoint_tells_of_its_own_steps_validation(fit):
    events = []
    result = fit(Mlp, table(), table(9), checkpoint_every=4, callbacks=[events.append])
    saved = {event.step: event.metrics for event in events if isinstance(event, rt.events.CheckpointSaved)}
    first, second = ({"valid/loss": loss} for loss in curve(result, "valid/loss"))
    assert saved == {4: {}, 5: first, 8: {}, 10: second}


class Scripted(Mlp):
    """Its validation metrics follow scripts, one value for each epoch, plus the mean of the rows' ids."""

    def __init__(self, **scripts):
        super().__init__()
        self.scripts, self.epoch = scripts, 0

    def run_step(self, step):
        self.epoch = step.epoch
        super().run_step(step)

    def validation_step(self, batch):
        return {
            name: script[self.epoch] + batch["id"].double().mean() for name, script in self.scripts.items()
        }


def best_step(result):
    return int(Path(result.best_checkpoint).name.split("-")[1])


@pytest.mark.parametrize(("accuracies", "best"), [([0.5, 0.9, 0.8, 0.7], 10), ([0.5, 0.6, 0.8, 0.7], 15)])
def test_a_resume_with_another_monitor_keeps_the_best_by_the_new_rule(fit, accuracies, best):
    run = partial(fit, partial(Scripted, loss=[2, 3, 1, 1], acc=accuracies), table(), table(1), name="run")
    assert best_step(run(epochs=2)) == 5
    assert best_step(run(epochs=2, monitor="valid/acc", mode="max")) == 10
    result = run(epochs=4, monitor="valid/acc", mode="max")
    assert (best_step(result), Path(result.best_checkpoint).exists()) == (best, True)


def test_scores_on_new_validation_data_are_not_compared_with_the_old(fit):
    run = partial(fit, partial(Scripted, loss=[1, 1.3, 1.2, 1.1]), table(), name="run")
    run(table(1), epochs=1, callbacks=[rt.EarlyStopping(patience=1)])
    interrupted(
        run, 12, table(9), epochs=4, allow_changes="data.valid", callbacks=[rt.EarlyStopping(patience=1)]
    )
    result = run(table(9), epochs=4, callbacks=[rt.EarlyStopping(patience=1)])
    assert (result.reason, best_step(result)) == ("completed", 20)


def test_early_stopping_on_another_metric_counts_anew(fit):
    run = partial(fit, partial(Scripted, loss=[1, 1, 1], other=[9, 8, 7]), table(), table(1), name="run")
    run(epochs=1, callbacks=[rt.EarlyStopping(patience=1)])
    assert run(epochs=3, callbacks=[rt.EarlyStopping("valid/other", patience=1)]).reason == "completed"


def test_a_misspelt_monitor_costs_no_checkpoint(fit):
    run = partial(fit, partial(Scripted, loss=[1, 2, 3]), table(), table(1), name="run", checkpoint_every=1)
    best = run(epochs=2).best_checkpoint
    with pytest.raises(rt.ConfigError, match="valid/los"):
        run(epochs=3, monitor="valid/los")
    assert run(epochs=3).best_checkpoint == best
