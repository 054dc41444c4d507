"""Files that don't fit are read page by page, and give the run that they would give if they did."""

import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrainer as rt
from raytrainer._data import files, inspection, opening
from raytrainer._data.formats.parquet import ParquetFile
from raytrainer._data.sources import resolve
from support.files import WRITERS, write_images
from support.plain import assert_same_run, curve, interrupted
from support.tasks import Mlp, table


class Counting(Mlp):
    def compute_loss(self, batch):
        ids = batch["id"].double()
        return {"loss": (self.net[0].bias.sum() - ids.sin()).square().mean(), "id": ids.mean()}


@pytest.fixture
def stream(monkeypatch):
    """From now on nothing fits in memory."""

    def stream():
        monkeypatch.setattr(opening.LocalHost, "max_loaded_bytes", 0)
        monkeypatch.setattr(opening, "_MAX_PAGE_ROWS", 25)

    return stream


def write(folder, extension="parquet", rows=500):
    folder.mkdir()
    for name, (start, stop) in {"a": (0, 1), "b": (1, 1), "c": (1, 8), "d": (8, rows)}.items():
        WRITERS[extension](pa.table({"id": np.arange(start, stop)}), folder / f"{name}.{extension}")
    return folder


@pytest.mark.parametrize(("extension", "shuffle"), [("parquet", True), ("arrow", True), ("csv", False)])
def test_a_run_begun_in_memory_goes_on_streaming_and_ends_as_the_tables_does(
    fit, tmp_path, stream, extension, shuffle
):
    folder, rows = write(tmp_path / "data", extension), pa.table({"id": np.arange(500)})
    run = partial(fit, Counting, shuffle=shuffle, shuffle_window=100, batch_size=30, micro_batch_size=10)
    expected = run(rows, rows)
    interrupted(run, 11, folder, folder, name="run")
    stream()
    assert_same_run(run(folder, folder, name="run"), expected, Counting)


@pytest.mark.parametrize("extension", ["jsonl", "arrows"])
def test_large_files_that_cannot_seek_stream_in_a_lane_each(fit, tmp_path, stream, monkeypatch, extension):
    monkeypatch.setattr(files, "_ALWAYS_ALL_LANES_BYTES", 0)
    folder = write(tmp_path / "data", extension)
    run = partial(
        fit,
        Counting,
        folder,
        shuffle=True,
        shuffle_window=100,
        batch_size=50,
        micro_batch_size=25,
        epochs=None,
        steps=25,
    )
    held = run()
    stream()
    interrupted(run, 17, name="run")
    assert_same_run(run(name="run"), held, Counting)
    assert curve(held, "train/id_epoch")[:2] == pytest.approx([249.5] * 2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_deep_into_parquet_leaves_the_used_rows_unread(fit, tmp_path, stream, monkeypatch, shuffle):
    stream()
    monkeypatch.setattr(inspection, "_HASHED_WHOLE_BYTES", 0)
    pq.write_table(pa.table({"id": np.arange(64_000)}), tmp_path / "rows.parquet", row_group_size=20)
    monkeypatch.setattr(opening, "_MAX_PAGE_ROWS", 640)
    settings = {
        "batch_size": 640,
        "micro_batch_size": 640,
        "shuffle_window": 1280,
        "epochs": None,
        "name": "run",
    }
    run = partial(fit, Counting, tmp_path / "rows.parquet", shuffle=shuffle, **settings)
    run(steps=90)
    read, original = [], ParquetFile.tables
    monkeypatch.setattr(
        ParquetFile, "tables", lambda *args: (read.append(len(t)) or t for t in original(*args))
    )
    assert run(steps=91).steps == 91
    assert 640 <= sum(read) < 6400


def test_large_data_is_known_by_its_files_wherever_they_are(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "_HASHED_WHOLE_BYTES", 0)
    run = partial(fit, Counting, batch_size=50, name="run")
    interrupted(run, 3, write(tmp_path / "data"))
    moved = shutil.copytree(tmp_path / "data", tmp_path / "elsewhere", copy_function=shutil.copyfile)
    (moved / "d.parquet").rename(moved / "renamed.parquet")
    interrupted(run, 5, moved)
    swapped = np.arange(8, 500)
    swapped[[300, 301]] = swapped[[301, 300]]
    WRITERS["parquet"](pa.table({"id": swapped}), moved / "renamed.parquet")
    with pytest.raises(rt.ConfigError, match=r"data\.train: file renamed\.parquet was \w+, is now"):
        run(moved)
    assert run(moved, allow_changes=["data"]).steps == 20


def test_a_file_that_changes_under_a_run_is_named(fit, tmp_path, stream):
    stream()
    folder = write(tmp_path / "data")

    def replace(event):
        if isinstance(event, rt.events.RunStarted):
            pq.write_table(table(), folder / "d.parquet")

    with pytest.raises(rt.DataError, match=r"d\.parquet has changed since it was listed"):
        fit(Counting, folder, callbacks=[replace])


def test_images_sorted_by_class_are_fully_shuffled_held_or_not(fit, tmp_path, stream):
    class Labels(Mlp):
        def compute_loss(self, batch):
            return {"loss": self.net[0].bias.sum(), "label": batch["label"].double().mean()}

    write_images(tmp_path / "images", each=40)
    run = partial(fit, Labels, tmp_path / "images", tmp_path / "images", shuffle=True, batch_size=30)
    held = run()
    stream()
    assert_same_run(run(), held, Labels)
    assert curve(held, "train/label") == pytest.approx([1] * 8, abs=0.4)


def test_parquet_is_sized_by_its_values_and_not_by_how_well_they_pack(tmp_path):
    rows = pa.table({f"flag {n}": np.arange(100_000) % 2 for n in range(10)})
    pq.write_table(rows, tmp_path / "flags.parquet", row_group_size=30_000)
    assert resolve(tmp_path, "training").size == pytest.approx(rows.nbytes, rel=0.05)


def test_a_store_that_drops_a_connection_costs_no_row(tmp_path, monkeypatch):
    original, failures = ParquetFile.tables, [OSError("connection reset")] * 2

    def dropping(*args):
        for number, each in enumerate(original(*args)):
            if number == 3 and failures:
                raise failures.pop()
            yield each

    monkeypatch.setattr(ParquetFile, "tables", dropping)
    monkeypatch.setattr(files, "_RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(files.FileEntry, "is_remote", True)
    assert rt.Files(write(tmp_path / "data")).read()["id"].to_pylist() == list(range(500))
    assert not failures
