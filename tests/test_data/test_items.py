"""A data set's items reach the task with the types and shapes that they had."""

import enum
import os
import pickle
import uuid
from datetime import UTC, datetime, timedelta

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

import raytrainer as rt
from raytrainer._data.columns import to_arrow, to_numpy
from raytrainer._data.extension_types import NESTED
from raytrainer._data.fingerprint import fingerprint
from raytrainer._data.map_style import MapStyleDataset
from raytrainer._engine.batches import default_collate
from support.batches import batches_of


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return list(map(described, value)) if isinstance(value, list | tuple) else (type(value), value)


def boxes(count, dtype=torch.float64):
    return torch.arange(4 * count).reshape(count, 4).to(dtype)


COLUMNS = {
    "targets": [
        {"boxes": boxes(n, torch.float32), "labels": torch.ones(n, dtype=torch.int32), "id": torch.tensor(n)}
        for n in (0, 2, 0)
    ],
    "no boxes in any": [{"boxes": boxes(0), "masks": torch.zeros(0, 2, 3, dtype=torch.bool)}] * 2,
    "bare boxes": [boxes(0), boxes(2)],
    "empty in the middle": [torch.zeros(2, 0, 3).int(), torch.zeros(2, 1, 3).int()],
    "other numbers of dimensions": [torch.ones(2, 2).byte(), torch.ones(2, 2, 3).byte(), None],
    "other keys": [{"x": 0}, {"speed": 0.5, 7: torch.ones(1, dtype=torch.complex64)}, {}],
    "deep": [{"a": [{"b": (boxes(0, torch.float16), "name", 1)}], "c": [1, 2]}] * 2,
    "crops": [[boxes(1), boxes(2, torch.uint8)], [boxes(0), "none"]],
    "lists of objects": [[]] * 9 + [[{"box": boxes(1)}]],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_nested_tensors_keep_their_type_and_shape(fit, name):
    items = [(torch.ones(2), value) for value in COLUMNS[name]]
    trained, validated = batches_of(fit, items, items)
    assert described(trained["item_1"]) == described(validated["item_1"]) == described(COLUMNS[name])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([boxes(2).T] * 2, torch.stack([boxes(2).T] * 2)),
        ([boxes(2)[:, 1]] * 2, torch.tensor([[1.0, 5.0]] * 2)),
        ([boxes(0)] * 3, torch.zeros(3, 0, 4)),
        ([[torch.ones(2, 2)] * 2] * 3, torch.ones(3, 2, 2, 2)),
        ([[torch.tensor(1), torch.tensor(2)]] * 2, torch.tensor([[1, 2]] * 2)),
        ([[1, 2], [3, 0.5]], torch.tensor([[1, 2], [3, 0.5]])),
        ([[[1], [2]], [[3], [4]]], torch.tensor([[[1], [2]], [[3], [4]]])),
        ([[True], [False]], torch.tensor([[True], [False]])),
    ],
)
def test_what_has_one_shape_is_stacked(fit, values, expected):
    (batch,) = batches_of(fit, [{"x": value} for value in values])
    assert described(batch["x"]) == described(expected.double() if expected.is_floating_point() else expected)


def test_paths_enums_and_times_arrive_as_plain_values(fit, tmp_path):
    size, when = enum.IntEnum("Size", "small")(1), pd.Timestamp("2024-01-01 12:00", tz="Europe/Paris")
    (batch,) = batches_of(fit, [{"path": tmp_path, "about": {"size": size, "when": when, "at": [tmp_path]}}])
    about = {"size": 1, "when": datetime(2024, 1, 1, 11, tzinfo=UTC), "at": [str(tmp_path)]}
    assert batch == {"path": [str(tmp_path)], "about": [about]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.str_(""), ""),
        (np.bytes_(b""), b""),
        (uuid.UUID(int=1), uuid.UUID(int=1)),
        (pd.Timedelta(-1.5, "s"), timedelta(seconds=-1.5)),
        (pd.NaT, None),
    ],
)
def test_what_a_frames_cell_holds_arrives_inside_a_dict(fit, value, expected):
    assert batches_of(fit, [{"about": {"cell": value}}]) == [{"about": [{"cell": expected}]}]


def test_a_grey_image_among_coloured_ones_arrives(fit):
    images = [Image.new("L" if n == 1 else "RGB", (2, 3), n) for n in range(10)]
    column = datasets.Dataset.from_dict({"image": images})
    for batch in batches_of(fit, column, column):
        assert described(batch["image"]) == described([torch.from_numpy(np.array(each)) for each in images])


def test_tensors_inside_a_tables_structs_and_lists_keep_their_shape():
    squares = np.arange(8, dtype=np.int16).reshape(2, 2, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(squares)
    columns = {
        "struct": pa.StructArray.from_arrays([tensors, pa.array(["a", "b"])], ["t", "s"]),
        "list": pa.ListArray.from_arrays([0, 0, 2], tensors),
        "gap": tensors.take([1, None]),
        "no boxes": pa.array([[], []], pa.list_(pa.list_(pa.int16(), 4))),
    }
    a, b = torch.from_numpy(squares)
    assert described(default_collate({name: to_numpy(each) for name, each in columns.items()})) == described(
        {
            "struct": [{"t": a, "s": "a"}, {"t": b, "s": "b"}],
            "list": [[], [a, b]],
            "gap": [b, None],
            "no boxes": torch.zeros(2, 0, 4, dtype=torch.int16),
        }
    )


def test_items_have_the_fingerprint_of_their_table():
    columns = {
        "image": [np.full((2, n + 1), n, np.uint8) for n in range(3)],
        "tokens": [[1, 2], [], [3]],
        "target": [{"boxes": np.ones((n, 4), np.float32), "id": np.int32(n)} for n in range(3)],
    }
    items = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    table = pa.table({name: to_arrow(values) for name, values in columns.items()})
    assert fingerprint(MapStyleDataset(items).tables(0)) == fingerprint([table])


def test_items_that_no_table_holds_are_still_told_apart():
    one, same, other = (
        MapStyleDataset([np.zeros((2, 2)), np.full((2, 2, 3), n)]).tables(0) for n in (1, 1, 2)
    )
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def test_a_column_that_claims_to_hold_items_cannot_run_code():
    with pytest.raises(pickle.UnpicklingError, match="getpid is not allowed"):
        NESTED.decode(pickle.dumps(os.getpid))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([{"x": {"y": object()}}], "'x' of the data set's items can't become a column: it holds a object"),
        ([torch.eye(2).to_sparse()], "Item 0 of the data set can't be read: .* Use dense tensors"),
        ([{"x": 1}] * 8 + [{"x": "one"}], "A column changes its type from row to row: .* x "),
    ],
)
def test_items_that_cannot_arrive_are_refused(fit, items, message):
    with pytest.raises(rt.DataError, match=message):
        batches_of(fit, [{"z": 1}], items)
