"""Checkpoints are whole or passed over, never trusted blindly and never lost."""

import collections
import errno
import json
import math
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from pyarrow import fs as pafs

import raytrainer as rt
from raytrainer._checkpoint import format as checkpoint_format
from raytrainer._checkpoint.format import Checkpoint
from raytrainer._checkpoint.store import RunStore
from raytrainer._core import codec, reminder, storage
from raytrainer._driver.triggers import Trigger
from raytrainer._engine.strategies.replicated import optimizer_state
from support.files import bytes_in
from support.plain import assert_matches_plain, assert_same_run, interrupted, plain_loop, weights
from support.processes import wait_until
from support.tasks import Mlp, Noisy, Wide, adamw, table

STORED = Path(__file__).parents[1] / "stored"


def checkpoints(fit):
    return sorted((fit.storage / "run" / "checkpoints").iterdir())


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[int(at * (len(content) - 1))] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a flipped tensor": lambda folder: flip(folder / "part-00001.safetensors", 1),
    "a flipped header": lambda folder: flip(folder / "part-00000.safetensors", 0.05),
    "a flipped manifest": lambda folder: flip(folder / "manifest.json", 0.5),
    "a flipped history": lambda folder: flip(folder / "history.parquet", 0.5),
    "a flipped driver state": lambda folder: flip(folder / "driver.safetensors", 0.5),
    "half a manifest": lambda folder: (folder / "manifest.json").write_text('{"format": "raytr'),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "a missing part": lambda folder: (folder / "part-00001.safetensors").unlink(),
    "a short part": lambda folder: (folder / "part-00001.safetensors").write_bytes(b"short"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(fit, caplog, damage):
    run = partial(fit, Mlp, table(), name="run", checkpoint_every=2, workers=2)
    interrupted(run, 5)
    previous, newest = checkpoints(fit)
    DAMAGE[damage](newest)
    events = []
    result = run(callbacks=[events.append])
    assert (events[0].step, previous.name[:13]) == (4, "step-00000004")
    assert caplog.text.count(f"Passing over the checkpoint {newest.name}") == 1
    assert_matches_plain(result, Mlp, plain_loop(Mlp, table()))
    assert [folder.name[:13] for folder in checkpoints(fit)] == ["step-00000008", "step-00000010"]


@pytest.mark.parametrize("damage", ["a flipped tensor", "no manifest"])
def test_with_no_sound_checkpoint_left_the_run_never_starts_afresh(fit, damage):
    run = partial(fit, Mlp, table(), name="run", workers=2)
    run()
    for folder in checkpoints(fit):
        DAMAGE[damage](folder)
    with pytest.raises(rt.CheckpointError, match="none is left whole"):
        run()
    assert len(checkpoints(fit)) == 2


def test_a_run_killed_during_its_first_save_starts_over_with_a_warning(fit, caplog):
    leftover = fit.storage / "run" / "checkpoints" / "step-00000005-1.0123abcd-1"
    leftover.mkdir(parents=True)
    (leftover / "part-00000.safetensors").write_bytes(b"half")
    assert fit(Mlp, table(), name="run").steps == 10
    assert "its save never finished" in caplog.text
    assert not leftover.exists()


def test_a_newer_format_is_refused_and_not_passed_over(fit):
    result = fit(Mlp, table(), name="run")
    file = Path(result.checkpoint, "manifest.json")
    body = json.loads(file.read_text()) | {"version": checkpoint_format.FORMAT_VERSION + 1}
    del body["checksum"]
    file.write_text(json.dumps(body | {"checksum": checkpoint_format._checksum_of_json(body)}))
    for attempt in (partial(fit, Mlp, table(), name="run"), partial(rt.load, Mlp, result.checkpoint)):
        with pytest.raises(rt.CheckpointError, match="Upgrade raytrainer"):
            attempt()


def test_a_run_stored_in_format_1_still_loads_and_resumes(fit):
    """The sample is this run on 2 sharded workers, interrupted at step 7."""
    task = partial(Mlp, adamw, torch.optim.lr_scheduler.CosineAnnealingLR)
    shutil.copytree(STORED / "format-1", fit.storage / "run")
    run = partial(fit, task, table(), table(9), shuffle=True)
    events = []
    result = run(name="run", workers=3, callbacks=[events.append])
    assert events[0].step == 7
    assert_same_run(result, run(), task)


def test_each_worker_writes_a_plain_safetensors_file_with_its_share(fit):
    task = partial(Mlp, adamw, width=400)
    result = fit(task, table(), workers=4, steps=1)
    parts = [safetensors.torch.load_file(file) for file in Path(result.checkpoint).glob("part-*")]
    sizes = [sum(tensor.numel() for tensor in part.values() if tensor.ndim) for part in parts]
    assert (len(sizes), sum(sizes)) == (4, 3 * sum(parameter.numel() for parameter in task().parameters()))
    assert max(sizes) <= 1.15 * sum(sizes) / 4


def test_in_main_mode_the_others_store_the_weights_while_rank_0_stores_the_optimizer_state(fit):
    task = partial(Mlp, adamw, width=400)
    result = fit(task, table(), workers=3, optimize="main", steps=1)
    parts = map(safetensors.torch.load_file, sorted(Path(result.checkpoint).glob("part-*")))
    first, *others = (sum(tensor.numel() for tensor in part.values() if tensor.ndim) for part in parts)
    weight_count = sum(parameter.numel() for parameter in task().parameters())
    assert (first, sum(others)) == (2 * weight_count, weight_count)
    assert max(others) <= 1.15 * weight_count / 2


def test_training_goes_on_while_a_checkpoint_is_written_from_a_copy(fit, monkeypatch):
    write, trained_on = storage.Location.write, threading.Event()

    def held_back(location, content):
        if "step-00000002" in location.path:
            assert trained_on.wait(60)
        write(location, content)

    def release(event):
        if isinstance(event, rt.events.StepEnded) and event.step == 3:
            trained_on.set()

    expected = fit(Mlp, table(), steps=2)
    monkeypatch.setattr(storage.Location, "write", held_back)
    fit(Mlp, table(), steps=4, checkpoint_every=2, name="run", callbacks=[release])
    torch.testing.assert_close(
        weights(Mlp, checkpoints(fit)[0]), weights(Mlp, expected.checkpoint), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("every", "steps"), [(4, [4, 8, 12, 15]), ("2 epochs", [10, 15]), (None, [5, 10, 15])]
)
def test_checkpoints_come_by_steps_or_epochs_and_at_the_end(fit, every, steps):
    events = []
    fit(Mlp, table(), epochs=3, checkpoint_every=every, callbacks=[events.append])
    assert [event.step for event in events if isinstance(event, rt.events.CheckpointSaved)] == steps


def test_checkpoints_come_by_the_clock(fit):
    now = [0.0]
    trigger = Trigger("10m", clock=lambda: now[0])
    now[0] = 599
    assert not trigger.is_due(1, ended_epoch=1)
    now[0] = 600
    assert trigger.is_due(2)
    trigger.reset()
    assert not trigger.is_due(3)

    fit(Mlp, table(), epochs=1, checkpoint_every="0.000001s", keep_last=9, name="run")
    assert len(checkpoints(fit)) == 5


@pytest.mark.parametrize("failures", [2, math.inf])
def test_a_full_disk_is_retried_then_reported_with_the_last_checkpoint_intact(fit, monkeypatch, failures):
    write, attempts = storage.Location._write_once, []

    def full(location, content):
        if "step-00000010" in location.path and len(attempts) < failures:
            attempts.append(location)
            write(location, bytes_in(content)[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(location, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "_RETRY_DELAYS", (0, 0, 0))
        patch.setattr(storage.Location, "_write_once", full)
        if failures == math.inf:
            with pytest.raises(rt.CheckpointError, match=r"No space left on device.*Run.storage"):
                fit(Mlp, table(), name="run", keep_last=1)
        else:
            fit(Mlp, table(), name="run", keep_last=1)
    events = []
    assert_matches_plain(
        fit(Mlp, table(), name="run", callbacks=[events.append]), Mlp, plain_loop(Mlp, table())
    )
    assert events[0].step == (5 if failures == math.inf else 10)


def test_of_two_drivers_under_one_name_the_newer_wins(fit):
    newer = []

    def start_another(event):
        if isinstance(event, rt.events.CheckpointSaved) and not newer:
            newer.append(fit(Noisy, table(), name="run", epochs=3))

    with pytest.raises(rt.CheckpointError, match="A newer driver has taken over"):
        fit(Noisy, table(), name="run", epochs=3, workers=2, callbacks=[start_another])
    assert fit(Noisy, table(), name="run", epochs=3) == newer[0]
    assert_same_run(newer[0], fit(Noisy, table(), epochs=3), Noisy)


def test_storage_may_be_any_fsspec_filesystem(fit):
    run = partial(fit, Mlp, table(), name="run 100%", storage="memory://bucket/runs")
    interrupted(run, 7)
    result = run()
    assert result.checkpoint.startswith("memory://bucket/runs/run 100%/checkpoints/")
    assert_matches_plain(result, Mlp, plain_loop(Mlp, table()))


def test_the_default_storage_lies_under_the_home_folder(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert fit(Mlp, table(), storage=None, name="run").checkpoint.startswith(
        f"{tmp_path}/home/.raytrainer/runs/run/"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


class Remembering(Mlp):
    def __init__(self, memory=None):
        super().__init__()
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def test_extra_state_keeps_its_types_and_load_gives_eval_mode(fit):
    memory = {
        3: collections.Counter({6: 1}),
        (1, "a"): [math.inf, None, True, b"\xff", {2}, torch.bfloat16, torch.Size([2]), Path("a/b")],
        "numpy": np.float32(1.5),
        "queue": collections.deque([1], maxlen=4),
    }
    task = rt.load(Remembering, fit(partial(Remembering, memory), table(), workers=2).checkpoint)
    assert repr(task.memory) == repr(memory)
    assert not task.training


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(0, 3),
        torch.tensor(True),
        torch.ones(2, 3).T.bfloat16(),
        torch.tensor([1 + 2j]),
        torch.eye(3).to_sparse(),
    ],
)
def test_unusual_tensors_survive(fit, tensor):
    memory = [tensor, tensor]
    torch.testing.assert_close(codec.loads(codec.dumps(memory, "test")), memory, atol=0, rtol=0)
    loaded = rt.load(Remembering, fit(partial(Remembering, memory), table(), steps=1).checkpoint)
    torch.testing.assert_close(loaded.memory, memory, atol=0, rtol=0)


def test_state_that_would_need_pickle_is_refused_before_step_1(fit):
    events = []
    with pytest.raises(rt.TaskError, match=r"Can't save model/_extra_state/lock.*no pickled objects"):
        fit(partial(Remembering, {"lock": object()}), table(), callbacks=[events.append])
    assert events == []


def test_load_says_what_is_wrong(fit):
    result = fit(Mlp, table(), name="run", workers=2)
    with pytest.raises(
        rt.CheckpointError, match=r"net\.0\.bias has shape \(16,\) in the checkpoint and \(8,\)"
    ):
        rt.load(partial(Mlp, width=8), result.checkpoint)
    with pytest.raises(rt.CheckpointError, match=f"its newest checkpoint is {result.checkpoint}"):
        rt.load(Mlp, fit.storage / "run")
    with pytest.raises(rt.CheckpointError, match="There is no checkpoint at"):
        rt.load(Mlp, fit.storage / "nowhere")
    with pytest.raises(rt.CheckpointError, match="checkpoint is None"):
        rt.load(Mlp, result.best_checkpoint)
    DAMAGE["a flipped header"](Path(result.checkpoint))
    with pytest.raises(rt.CheckpointError, match=r"damaged: .*part-00000.*fails its checksum"):
        rt.load(Mlp, result.checkpoint)


def test_a_store_that_hangs_is_not_waited_for_in_silence(fit, monkeypatch, caplog):
    write = storage.Location.write

    def held_back(location, content):
        if location.name == "manifest.json":
            wait_until(lambda: "Waiting for a checkpoint to be written" in caplog.text, "the reminder")
        write(location, content)

    monkeypatch.setattr(reminder, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(storage.Location, "write", held_back)
    assert fit(Mlp, table(), steps=1).checkpoint


def test_a_checkpoint_that_another_driver_was_still_writing_counts_once_it_is_committed(fit):
    manifest = Path(fit(Mlp, table(), name="run").checkpoint, "manifest.json")
    store, content = RunStore(storage.Location.parse(fit.storage / "run")), manifest.read_bytes()
    manifest.write_bytes(content[:100])
    assert store.newest().manifest["step"] == 5
    manifest.write_bytes(content)
    assert store.newest().manifest["step"] == 10


def test_a_store_whose_every_other_listing_or_read_fails_loses_nothing(fit, monkeypatch):
    def flaky(method):
        fails = threading.local()

        def call(*args, **kwargs):
            fails.now = not getattr(fails, "now", False)
            if fails.now:
                raise OSError("503 Slow Down")
            return method(*args, **kwargs)

        return call

    monkeypatch.setattr(storage, "_RETRY_DELAYS", (0, 0, 0))
    for name in ("get_file_info_selector", "open_input_stream"):
        monkeypatch.setattr(pafs.FSSpecHandler, name, flaky(getattr(pafs.FSSpecHandler, name)))
    run = partial(fit, Mlp, table(), name="run", storage="memory://flaky")
    interrupted(run, 7)
    assert_matches_plain(run(), Mlp, plain_loop(Mlp, table()))


def test_workers_read_little_more_than_their_share_of_what_one_worker_saved(fit):
    def moments_read(worker):
        sizes, saved = [], Checkpoint.open(storage.Location.parse(begun.checkpoint)).state()
        read = saved.read
        saved.read = lambda extents: (sizes.extend(e.stop - e.start for e in extents), read(extents))[1]
        optimizer_state._read_owned_state(
            worker.engine.strategy._owned, worker.engine.optimizers["default"], saved
        )
        return sum(sizes)

    begun = fit(Wide, table(), steps=3, name="run")
    result = fit(Wide, table(), steps=4, name="run", workers=4, keep_last=3)
    assert max(fit.worker_group.inspect(moments_read)) < 0.4 * 2 * Wide().embedding.weight.nbytes
    torch.testing.assert_close(
        weights(Wide, result.checkpoint), weights(Wide, fit(Wide, table(), steps=4).checkpoint)
    )
