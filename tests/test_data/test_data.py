"""Rows reach `collate` as they were stored."""

import collections
import dataclasses
import decimal
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import raytrainer as rt
from raytrainer._data import gather
from raytrainer._data.columns import to_numpy
from raytrainer._data.feed import LocalBlock, View
from raytrainer._data.fingerprint import fingerprint, leading
from raytrainer._data.loader import Loader
from raytrainer._data.order import Order
from raytrainer._engine.batches import default_collate, move
from support.plain import assert_matches_plain, plain_loop
from support.processes import wait_until
from support.tasks import Mlp, table

VARIED = pa.table(
    {
        "text": ["a", "[b]ü", None, ""],
        "ragged": [[1, 2], [], [3], None],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16, dtype=np.uint8).reshape(4, 2, 2)),
        "nested": [[[1.0, 2.0]], [[3.0, 4.0]], [[5.0, 6.0]], [[7.0, 8.0]]],
        "missing": [1, None, 3, 4],
        "kind": pa.array(["x", "y", "x", "x"]).dictionary_encode(),
        "words": [["a"], ["b", "c"], [], ["d"]],
        "record": [{"k": 1}, {"k": 2}, {"k": 3}, {"k": 4}],
        "flag": [True, False, True, True],
        "blob": [b"\0", b"", b"ab", b"c"],
        "when": [datetime(2020, 1, day) for day in range(1, 5)],
        "price": [decimal.Decimal("1.50")] * 4,
    }
)


def first_batch(fit, data):
    batches = []

    class Peeking(Mlp):
        def compute_loss(self, batch):
            batches.append(batch)
            return self.net[0].bias.sum()

    fit(Peeking, data, micro_batch_size=12, steps=1)
    return batches[0]


@pytest.mark.parametrize("stored", [False, True])
def test_every_kind_of_column_arrives_intact(fit, tmp_path, stored):
    pq.write_table(VARIED, tmp_path / "varied.parquet", row_group_size=3)
    batch = first_batch(fit, tmp_path / "varied.parquet" if stored else VARIED)
    for name in ("text", "kind", "words", "record", "blob", "price"):
        assert batch[name] == VARIED[name].to_pylist()
    assert [None if row is None else row.tolist() for row in batch["ragged"]] == VARIED["ragged"].to_pylist()
    assert torch.equal(batch["image"], torch.arange(16, dtype=torch.uint8).view(4, 2, 2))
    assert batch["nested"].tolist() == VARIED["nested"].to_pylist()
    assert batch["missing"].isnan().tolist() == [False, True, False, False]
    assert batch["flag"].dtype == torch.bool
    assert batch["when"].tolist() == VARIED["when"].to_pylist()


def test_floats_take_torchs_default_type(fit):
    torch.set_default_dtype(torch.float32)
    batch = first_batch(fit, table())
    assert (batch["x"].dtype, batch["x"].shape, batch["y"].dtype) == (torch.float32, (12, 5), torch.int64)


@pytest.mark.parametrize(
    ("values", "warnings"),
    [
        ([2**24 + 1, None], 1),
        ([[-(2**24) - 1, None], [1]], 1),
        ([1_700_000_001.0, 0.5], 1),
        ([2**24 + 1, 1], 0),
        ([2**24, 2**40, None], 0),
        ([2**24 + 0.5, float("inf"), float("nan")], 0),
    ],
)
def test_the_default_batch_warns_once_where_it_rounds_whole_numbers(caplog, request, values, warnings):
    torch.set_default_dtype(torch.float32)
    for _ in range(2):
        default_collate({request.node.name: to_numpy(pa.array(values))})
    assert caplog.text.count(f"{request.node.name!r} has whole numbers that torch.float32 rounds") == warnings


@pytest.mark.parametrize(
    "column",
    [
        pa.array([2**53 + 1, None]),
        pa.array([-(2**63) + 1, None, 0]),
        pa.array([2**64 - 1, None], pa.uint64()),
        pa.array([2**53 + 1, None]).dictionary_encode(),
        pa.array([[2**53 + 1, None], [1, 2]]),
        pa.array([[2**53 + 1], [None, 2]]),
    ],
)
def test_integers_with_gaps_that_no_float_holds_stay_exact(column):
    assert default_collate({"id": to_numpy(column)})["id"] == column.to_pylist()


def test_a_pandas_frame_trains_like_its_table(fit):
    frame = table().to_pandas().set_index(pd.Index(range(100, 50, -1)))
    assert_matches_plain(fit(Mlp, frame, workers=2), Mlp, plain_loop(Mlp, table()))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my [data] 100%"
    (folder / "sub").mkdir(parents=True)
    data = table()
    pq.write_table(data[:1], folder / "a.parquet")
    pq.write_table(data[:0], folder / "b.parquet")
    pq.write_table(data[1:8].select(["y", "x", "id"]), folder / "c.PARQUET")
    pq.write_table(data[8:].set_column(0, "id", data[8:]["id"].cast("int32")), folder / "sub" / "000000_0", 5)
    for stray in ("_SUCCESS", ".DS_Store", ".a.parquet.crc", "README.md"):
        (folder / stray).write_text("stray")
    return folder


@pytest.mark.parametrize("form", ["folder", "uri", "pattern", "list"])
def test_uneven_parquet_files_are_read_in_order_however_they_are_named(fit, folder, form):
    paths = {
        "folder": folder,
        "uri": folder.as_uri(),
        "pattern": f"{folder.parent}/my*/*",
        "list": [folder / "a.parquet", str(folder / "c.PARQUET"), folder / "sub"],
    }
    assert_matches_plain(fit(Mlp, paths[form], workers=3), Mlp, plain_loop(Mlp, table()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:-20], r"Can't read .*d\.parquet as Parquet"),
        (lambda whole: b"", r"Can't read .*d\.parquet as Parquet"),
        (lambda whole: whole[:4] + bytes(200) + whole[204:], r"Can't read .*d\.parquet as Parquet"),
        (table().drop_columns("y"), r"d\.parquet has the columns \['id', 'x'\]"),
        (table().set_column(2, "y", pa.array(["cat"] * 50)), r"d\.parquet clashes with the files before it"),
    ],
)
def test_a_bad_file_is_named(fit, folder, content, message):
    pq.write_table(content if isinstance(content, pa.Table) else table(), folder / "d.parquet")
    if callable(content):
        (folder / "d.parquet").write_bytes(content((folder / "d.parquet").read_bytes()))
    with pytest.raises(rt.DataError, match=message):
        fit(Mlp, folder)


def test_a_columns_type_depends_on_its_micro_batch_alone():
    parts = [[1, 2], [3, None], [5.5, 6.5], [7, 8]]
    view = View(Order(8), tuple(LocalBlock(pa.table({"n": part})) for part in parts), 8)
    spans = [range(2), range(6, 8), range(2, 4), range(1, 3), range(5, 7), range(2)]
    loaded = [columns["n"] for columns in Loader().read(view, spans, lambda: None)]
    assert "".join(column.dtype.kind for column in loaded) == "iififi"
    assert loaded[4].tolist() == [6.5, 7]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 12), max_size=4))
def test_a_fingerprint_ignores_how_the_rows_are_cut(cuts):
    data = pa.concat_tables([VARIED] * 3)
    edges = [0, *sorted(cuts), 12]
    blocks = [data[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    assert fingerprint(blocks) == fingerprint([data.combine_chunks()])
    assert fingerprint(leading(blocks, 5)) == fingerprint([data[:5]])


@pytest.mark.parametrize("name", [name for name in VARIED.column_names if name != "price"])
def test_a_fingerprint_names_the_column_whose_rows_moved(name):
    moved = VARIED.set_column(VARIED.column_names.index(name), name, VARIED[name].take([1, 0, 2, 3]))
    before, after = fingerprint([VARIED]), fingerprint([moved])
    assert [key for key in before if before[key] != after[key]] == [f"values of {name}"]


def test_nested_batches_move_and_everything_else_passes_through():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        note: str

    point, one, other = collections.namedtuple("Point", "x y"), torch.ones(1), object()
    batch = collections.UserDict(a=[one, (one, "text")], b=point(one, None), c=Pair(one, "note"), d=other)
    moved = move(batch, torch.device("meta"))
    assert (type(moved), moved["a"][1][1], moved["c"].note, moved["d"]) == (
        type(batch),
        "text",
        "note",
        other,
    )
    assert all(tensor.is_meta for tensor in (moved["a"][0], moved["a"][1][0], moved["b"].x, moved["c"].left))
    assert batch["a"][0] is one


def test_blocks_that_disagree_on_their_columns_are_refused():
    view = View(Order(2), (LocalBlock(pa.table({"a": [1]})), LocalBlock(pa.table({"b": [1]}))), 2)
    with pytest.raises(rt.DataError, match=r"the columns \['a'\], and others \['b'\]"):
        next(Loader().read(view, [range(2)], lambda: None))


@pytest.mark.parametrize("least_chunk_bytes", [0, 1 << 20])
def test_rows_from_several_blocks_and_chunks_convert_as_they_would_alone(monkeypatch, least_chunk_bytes):
    monkeypatch.setattr(gather, "_MIN_CHUNK_BYTES", least_chunk_bytes)
    data = pa.concat_tables([VARIED[:1], VARIED[1:], VARIED[:0], VARIED[2:], VARIED[:3]])
    view = View(Order(9, 9), (LocalBlock(data[:5]), LocalBlock(data[5:])), 9)
    spans = [range(2), range(2, 3), range(4, 9)]
    for span, found in zip(spans, Loader().read(view, spans, lambda: None), strict=True):
        rows = data.take(view.order.rows_at(span))
        assert repr(found) == repr(
            {name: to_numpy(rows[name].combine_chunks()) for name in rows.column_names}
        )


def test_a_closing_loader_sees_its_fetch_out_and_begins_no_other():
    class Slow(LocalBlock):
        def load(self):
            seen.append("fetching")
            wait_until(lambda: loader._closed, "the close")
            seen.append("fetched")
            return super().load()

    seen, loader = [], Loader()
    view = View(Order(4), tuple(Slow(pa.table({"n": [n, n]})) for n in range(2)), 4)
    loader.warm_soon(view)
    wait_until(lambda: seen, "the first fetch")
    loader.close()
    assert seen == ["fetching", "fetched"]
    with pytest.raises(RuntimeError, match="closed"):
        next(loader.read(view, [range(4)], lambda: None))
