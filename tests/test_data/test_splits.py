"""Validation and evaluation data have the training data's labels and types, or the user is told."""

import datetime

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import raytrainer as rt
from raytrainer._data import value_types
from support.batches import Recording, batches_of
from support.files import WRITERS

ANIMALS = ["ant", "bee", "cat"]


class ImageFolder(Dataset):
    """It has the attributes of torchvision's."""

    def __init__(self, root):
        self.classes = sorted(folder.name for folder in root.iterdir())
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.files, self.target_transform = sorted(root.glob("*/*.png")), None

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return Image.open(self.files[index]), self.class_to_idx[self.files[index].parent.name]


def labelled(kind, root, classes):
    """One row of each class, labelled in the order of `classes`."""
    features = datasets.Features({"label": datasets.ClassLabel(names=classes)})
    rows = datasets.Dataset.from_dict({"label": classes}, features)
    if kind == "hugging face":
        return rows
    if kind == "its parquet":
        rows.to_parquet(file := root.with_suffix(".parquet"))
        return file
    for name in classes:
        (root / name).mkdir(parents=True)
        Image.new("RGB", (1, 1)).save(root / name / "0.png")
    folder = ImageFolder(root)
    wrapped = ConcatDataset([Subset(folder, range(len(folder)))])
    return {"path": root, "object": folder, "wrapped": wrapped, "stated": rt.Files(root, classes=classes)}[
        kind
    ]


def evaluated(data, result):
    Recording.seen.clear()
    rt.evaluate(Recording, data, checkpoint=result.checkpoint, cluster=rt.Cluster(workers=0))
    return Recording.seen[0]


@pytest.mark.parametrize("training", ["path", "object", "wrapped", "hugging face", "its parquet"])
def test_a_folder_that_lacks_a_class_gets_the_training_datas_labels(fit, tmp_path, training):
    train, valid = (
        labelled(training, tmp_path / "a", ANIMALS),
        labelled("path", tmp_path / "b", ["ant", "cat"]),
    )
    Recording.seen.clear()
    result = fit(Recording, train, valid, steps=1)
    assert Recording.seen[-1]["label"].tolist() == evaluated(valid, result)["label"].tolist() == [0, 2]


@pytest.mark.parametrize("training", ["path", "object", "hugging face"])
@pytest.mark.parametrize("other", ["object", "wrapped", "stated", "hugging face", "its parquet"])
def test_labels_that_would_shift_are_refused(fit, tmp_path, training, other):
    train, valid = (
        labelled(training, tmp_path / "a", ANIMALS),
        labelled(other, tmp_path / "b", ["ant", "cat"]),
    )
    message = "The label 1 means 'cat' in the {} data, but 'bee' in the training data"
    with pytest.raises(rt.DataError, match=message.format("validation")):
        fit(Recording, train, valid, steps=1)
    result = fit(Recording, train, labelled(other, tmp_path / "c", ["ant", "bee"]), steps=1)
    with pytest.raises(rt.DataError, match=message.format("evaluation")):
        evaluated(valid, result)


def test_a_data_set_that_takes_the_training_datas_numbers_passes(fit, tmp_path):
    train, valid = (
        labelled("object", tmp_path / "a", ANIMALS),
        labelled("object", tmp_path / "b", ["ant", "cat"]),
    )
    for numbers in (train.class_to_idx, {"ant": 0, "cat": 2}):
        valid.class_to_idx = numbers
        assert batches_of(fit, train, valid)[1]["item_1"].tolist() == [0, 2]


def test_other_classes_altogether_pass_with_a_warning(fit, tmp_path, caplog):
    train, valid = labelled("object", tmp_path / "a", ANIMALS), labelled("object", tmp_path / "b", ["x", "y"])
    assert batches_of(fit, train, valid)[1]["item_1"].tolist() == [0, 1]
    assert "no class name in common" in caplog.text


def test_the_parts_of_one_data_set_must_agree_on_their_labels(fit, tmp_path):
    sets = {"a": ANIMALS, "b": ["ant", "cat"]}
    with pytest.raises(rt.DataError, match="'cat' in part 1 of the ConcatDataset, but 'bee' in part 0"):
        fit(Recording, ConcatDataset([labelled("object", tmp_path / name, sets[name]) for name in sets]))
    with pytest.raises(rt.DataError, match=r"'cat' in .*b\.parquet, but 'bee' in .*a\.parquet"):
        fit(Recording, [labelled("its parquet", tmp_path / name, sets[name]) for name in sets])


def stored(kind, path, **columns):
    rows = pa.table(columns)
    if kind in WRITERS:
        WRITERS[kind](rows, file := path.with_suffix(f".{kind}"))
        return file
    return {"table": rows, "items": rows.to_pylist(), "hugging face": datasets.Dataset(rows)}[kind]


SOURCES = ["csv", "jsonl", "parquet", "arrow", "table", "items", "hugging face"]


@pytest.mark.parametrize("other", SOURCES)
@pytest.mark.parametrize("training", SOURCES)
def test_numbers_get_the_training_datas_type(fit, tmp_path, training, other):
    train = stored(training, tmp_path / "a", x=[0.5, 1.0], y=[1, 2], flag=[True, False])
    valid = stored(other, tmp_path / "b", x=[1, 2], y=[1.0, 2.0], flag=[0, 1])
    batch = batches_of(fit, train, valid)[1]
    assert {name: (each.dtype, each.tolist()) for name, each in batch.items()} == {
        "x": (torch.float64, [1, 2]),
        "y": (torch.int64, [1, 2]),
        "flag": (torch.bool, [False, True]),
    }


@pytest.mark.parametrize("kind", SOURCES)
def test_text_and_numbers_are_never_taken_for_each_other_in_silence(fit, tmp_path, caplog, kind):
    value_types._warn_of_other_kind.cache_clear()
    codes, numbers = stored(kind, tmp_path / "a", x=["A1", "B2"]), stored(kind, tmp_path / "b", x=[1, 2])
    (digits := tmp_path / "digits.csv").write_text("x\n007\n8\n")
    result = fit(Recording, codes, steps=1)
    assert evaluated(digits, result)["x"] == ["007", "8"]
    assert batches_of(fit, numbers, codes)[1]["x"] == ["A1", "B2"]
    assert caplog.text.count("'x' holds text in the validation data, but int64 in the training") == 1
    if kind != "csv":
        assert evaluated(numbers, result)["x"].tolist() == [1, 2]
        assert caplog.text.count("'x' holds int64 in the evaluation data, but text in the training") == 1
    if kind in WRITERS:
        assert evaluated(rt.Files(numbers, types={"x": "string"}), result)["x"] == ["1", "2"]
        assert evaluated(rt.Files(numbers, types={"x": "int8"}), result)["x"].dtype == torch.int8


def test_a_stray_cell_does_not_make_text_of_a_column_that_training_had_as_numbers(fit, tmp_path):
    (valid := tmp_path / "b.csv").write_text("x\n1\n2\nB7\n")
    with pytest.raises(rt.DataError, match="line 4: 'x' has 'B7'"):
        fit(Recording, pa.table({"x": [1, 2]}), valid, steps=1)


def test_bytes_are_not_taken_for_the_floats_of_a_transformed_image(fit):
    with pytest.raises(rt.DataError, match="'item' holds uint8 in the validation data, but float32"):
        fit(Recording, [np.zeros((2, 2), np.float32)], [np.zeros((2, 2), np.uint8)], steps=1)


def test_numbers_that_the_training_datas_type_cannot_hold_are_kept_with_a_warning(fit, caplog):
    train = pa.table({"years": [1, 2], "gappy": [1, 2], "ragged": [[0.5], [1.0, 2.0]]})
    valid = pa.table({"years": [0.5, 2], "gappy": [1, None], "ragged": [[1], [1, 2]]})
    batch = batches_of(fit, train, valid)[1]
    assert (batch["years"].tolist(), batch["gappy"].isnan().tolist()) == ([0.5, 2], [False, True])
    assert [row.dtype for row in batch["ragged"]] == [torch.float64] * 2
    assert "'years' was int64 in training" in caplog.text
    assert "gappy" not in caplog.text


def test_what_the_training_files_state_holds_for_a_bare_path(fit, tmp_path):
    (train := tmp_path / "a.csv").write_text(
        "n;price;day;land;small\n-999;1,5;2024-01-01;NA;1\n2;2;2024-01-02;US;2\n"
    )
    (valid := tmp_path / "b.csv").write_text("n;price;day;land;small\n-999;1.250;2024-03-01;NA;3\n")
    types = {"day": "date32", "land": "string", "small": "int16"}
    batch = batches_of(fit, rt.Files(train, missing=["-999"], types=types), valid)[1]
    assert (batch["n"].isnan().item(), batch["price"].item(), batch["land"]) == (True, 1250, ["NA"])
    assert (batch["day"].tolist(), batch["small"].dtype) == ([datetime.date(2024, 3, 1)], torch.int16)


def test_a_column_that_is_empty_on_one_side_says_nothing_of_its_type(fit, tmp_path):
    (train := tmp_path / "a.csv").write_text("n,note,label\n1,,cat\n")
    (valid := tmp_path / "b.csv").write_text("n,note,label\n1,late,\n")
    batch = batches_of(fit, train, valid)[1]
    assert (batch["note"], batch["label"]) == (["late"], [None])


def test_json_values_stay_as_written_where_the_training_datas_did(fit, tmp_path, caplog):
    (train := tmp_path / "a.jsonl").write_text('{"x": "one", "n": 1}\n{"x": [1], "n": 2}')
    (valid := tmp_path / "b.jsonl").write_text('{"x": [1], "n": 1}\n{"x": [2], "n": 2}')
    assert batches_of(fit, train, valid)[1]["x"] == [[1], [2]]
    batches_of(fit, valid, train)
    assert "'x' holds values of several kinds in the validation data" in caplog.text


def test_a_partition_that_is_text_in_training_stays_text(fit, tmp_path):
    for split, shops in {"train": ["07", "web"], "valid": ["07"]}.items():
        pq.write_to_dataset(pa.table({"n": range(len(shops)), "shop": shops}), tmp_path / split, ["shop"])
    assert batches_of(fit, tmp_path / "train", tmp_path / "valid")[1]["shop"] == ["07"]


def test_a_resume_compares_the_rows_and_not_how_they_were_read(fit, tmp_path):
    file = stored("csv", tmp_path / "a", x=[0.5, 1.5])
    fit(Recording, file, steps=1, name="run")
    assert (
        fit(Recording, rt.Files(file, types={"x": "float64"}, missing=["?"]), steps=2, name="run").steps == 2
    )
