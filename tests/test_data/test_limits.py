"""A file that is too deep, too wide or expands too far is refused by name, and one within the limits is read."""

import gzip
import json
import tracemalloc
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import raytrainer as rt
from raytrainer._data import images
from raytrainer._data.file_entry import translate_read_errors
from raytrainer._data.formats import base, limits
from raytrainer._data.formats.arrow_sizes import compressed_batches
from raytrainer._data.formats.csv import parser
from raytrainer._data.formats.parquet_pages import oversized_value
from support.batches import batches_of


def refusal(path, **options):
    with pytest.raises(rt.DataError) as error:
        rt.Files(path, **options).read()
    assert path.name in str(error.value)
    return str(error.value)


def write_arrow(rows, file, new=pa.ipc.new_file, compression=None):
    with new(file, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(rows)


@pytest.mark.parametrize("depth", [101, 2000, 100_000])
@pytest.mark.parametrize("marks", [("[", "]"), ('{"k":', "}")])
@pytest.mark.parametrize("around", ["{}", "[{}]"])
def test_json_that_is_nested_too_deeply_is_refused(tmp_path, depth, marks, around):
    row = f'{{"n": 1, "a": {marks[0] * depth}1{marks[1] * depth}}}'
    (file := tmp_path / "deep.jsonl").write_text("\n" + around.format(row))
    for options in ({}, {"types": {"a": "json"}}):
        assert "line 2: lists and objects are nested deeper than the limit of 100" in refusal(file, **options)


@pytest.mark.parametrize("marks", [("[", "]"), ('{"k":', "}")])
def test_json_at_the_limit_of_depth_trains(fit, tmp_path, marks):
    lines = [f'{{"a": {marks[0] * 100}1{marks[1] * 100}}}', f'{{"a": {marks[0] * 99}null{marks[1] * 99}}}']
    (file := tmp_path / "deep.jsonl").write_text("\n".join(lines))
    assert batches_of(fit, file)[0]["a"] == [json.loads(line)["a"] for line in lines]


def test_parquet_that_is_nested_too_deeply_is_refused(tmp_path):
    pq.write_table(
        pa.table({"a": [json.loads("[" * 60 + "1" + "]" * 60)]}), file := tmp_path / "deep.parquet"
    )
    assert "deeper than the limit of 100 levels" in refusal(file)


@pytest.mark.parametrize(
    ("keys", "per_row", "limit"), [(30_000, 1, "32 for each"), (100_001, 100_001, "100,000")]
)
@pytest.mark.parametrize("nested", [True, False])
def test_json_whose_keys_are_data_is_refused_with_a_remedy(tmp_path, keys, per_row, limit, nested):
    objects = [{f"k{n}": 1 for n in range(at, at + per_row)} for at in range(0, keys, per_row)]
    rows = [{"n": 1, **({"args": each} if nested else each)} for each in objects]
    (file := tmp_path / "keys.jsonl").write_text("\n".join(map(json.dumps, rows)))
    message = refusal(file)
    assert limit in message
    if nested:
        assert "rt.Files(types={'args': 'json'})" in message
        assert rt.Files(file, types={"args": "json"}).read().to_pylist() == rows
    else:
        assert "rt.Files(columns=...)" in message
        assert rt.Files(file, columns=["n"]).read().to_pylist() == [{"n": 1}] * len(rows)


def test_json_keys_that_add_up_over_many_files_are_refused(tmp_path):
    for part in range(30):
        lines = (json.dumps({"args": {f"k{part}-{n}": 1}}) for n in range(300))
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    assert "so many different keys" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("," * 5_000_000, 1),
        (";" * 5_000_000, 1),
        ('a,b\n1,2\n5" disk' + "," * 5_000_000, 3),
        ("a,b\n1,2\n" + ('"\n"' + "," * 50_000) * 100, 3),
    ],
    ids=["commas", "semicolons", "after a stray quote", "over many lines"],
)
def test_a_row_of_too_many_cells_is_refused_before_they_are_made(tmp_path, content, line):
    (file := tmp_path / "wide.csv").write_text(content)
    tracemalloc.start()
    message = refusal(file, delimiter=content[-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f"line {line}: the row has more cells than the limit of 100,000 columns" in message
    assert peak < 8 * len(content)  # what the list of its cells alone would take
    assert refusal(file) == message


def test_delimiters_inside_quotes_are_no_columns_and_the_limit_itself_is_allowed(tmp_path, monkeypatch):
    cell = ('a "b",' * 60_000 + "\n") * 3
    (file := tmp_path / "long.csv").write_text('n,text\n1,"{}"\n2,x\n'.format(cell.replace('"', '""')))
    assert rt.Files(file).read()["text"].to_pylist() == [cell, "x"]
    monkeypatch.setattr(parser, "MAX_COLUMNS", 3)
    file.write_text("a,b,c\n1,2,3\n")
    assert rt.Files(file).read().num_columns == 3
    file.write_text("a,b,c,d\n1,2,3,4\n")
    assert "limit of 3 columns" in refusal(file)


@pytest.mark.parametrize("write", [pq.write_table, write_arrow])
def test_a_columnar_file_of_too_many_columns_is_refused(tmp_path, monkeypatch, write):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    write(pa.table({"a": [1], "b": [2], "c": [3]}), file := tmp_path / "wide")
    assert "has 3 columns, and the limit is 2" in refusal(file)
    assert rt.Files(file, columns=["c"]).read().to_pydict() == {"c": [3]}


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), [value])


@pytest.mark.parametrize(
    "column",
    [
        lambda: repeated("x" * 80_000, 100_000),
        lambda: repeated(bytes(8_000_000), 1000),
        lambda: pa.ListArray.from_arrays(range(0, 100_001, 100), repeated("x" * 80_000, 100_000)),
        lambda: pa.StructArray.from_arrays([repeated("x" * 80_000, 100_000)], ["text"]),
        lambda: pa.DictionaryArray.from_arrays(np.arange(100_000).clip(0, 1), ["", "x" * 80_000]),
    ],
    ids=["text", "few rows", "in lists", "in a struct", "after a short row"],
)
@pytest.mark.parametrize("kind", ["parquet", "parquet with its schema", "arrow"])
def test_a_dictionary_that_expands_to_8_gb_is_refused(tmp_path, column, kind):
    rows, file = (
        pa.table({"a": (values := column()), "n": np.zeros(len(values), np.int8)}),
        tmp_path / "small",
    )
    if kind == "arrow":
        write_arrow(rows, file, compression="zstd")
    else:
        pq.write_table(rows, file, compression="zstd", store_schema=kind != "parquet", write_statistics=False)
    assert "expands to more than 1,024 MiB, and the limit is 10,000 times its size" in refusal(file)
    assert len(rt.Files(file, columns=["n"]).read()) == len(rows)


EXPANDING = {
    "runs of numbers": lambda file: pq.write_table(
        pa.table({"a": np.zeros(3_000_000)}), file, 10**7, compression="zstd"
    ),
    "shared prefixes": lambda file: pq.write_table(
        pa.table({"a": ["x" * 30_000] * 1000}),
        file,
        use_dictionary=False,
        column_encoding="DELTA_BYTE_ARRAY",
        compression="zstd",
        write_statistics=False,
    ),
    "compressed file": lambda file: write_arrow(
        pa.table({"a": np.zeros(3_000_000)}), file, compression="zstd"
    ),
    "compressed stream": lambda file: write_arrow(
        pa.table({"a": np.zeros(3_000_000)}), file, pa.ipc.new_stream, "zstd"
    ),
    "nulls": lambda file: write_arrow(pa.table({"a": pa.nulls(10**9)}), file),
    "run ends": lambda file: write_arrow(
        pa.table({"a": pa.RunEndEncodedArray.from_arrays([10**9], [1])}), file
    ),
}


@pytest.mark.parametrize("way", EXPANDING)
def test_every_other_encoding_that_expands_is_held_to_the_limit(tmp_path, monkeypatch, way):
    monkeypatch.setattr(limits, "_ALWAYS_DECODED_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "_MAX_DECODING_RATIO", 1000)
    EXPANDING[way](file := tmp_path / "small")
    kind = "parquet" if file.read_bytes().startswith(b"PAR1") else "arrow"
    assert "expands to more than" in refusal(file, format=kind)


def test_repeated_values_within_the_limit_are_read_in_bounded_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 1 << 20)
    texts = [f"{n // 1000}" * 2000 for n in range(5000)]
    pq.write_table(pa.table({"a": texts}), tmp_path / "a.parquet", 3000)
    write_arrow(pa.table({"a": pa.array(texts).dictionary_encode()}), tmp_path / "a.arrow", compression="lz4")
    for file in tmp_path.iterdir():
        assert rt.Files(file).read()["a"].to_pylist() == texts


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt", "a.parquet", "a.arrow", "a.png"])
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_compressed_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "_MAX_UNPACKING_RATIO", 500)
    (file := tmp_path / name).write_bytes(pa.compress(b"\n" * (4 << 20), codec, asbytes=True))
    assert "the limit is 500 times its size" in refusal(file)
    file.write_bytes(gzip.compress(b"line\n" * 1000))
    assert len(rt.Files(file, format="text").read()) == 1000


@pytest.mark.parametrize("small_rows", [0, 99])
@pytest.mark.parametrize("large", [bytes(3 << 20), np.zeros(3 << 17)], ids=["bytes", "numbers"])
@pytest.mark.parametrize("write", [pq.write_table, write_arrow])
def test_one_row_past_the_limit_is_refused_among_small_ones(tmp_path, monkeypatch, write, large, small_rows):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 1 << 20)
    column = [large[:1]] * small_rows + [large]
    write(pa.table({"blob": column, "n": range(len(column))}), file := tmp_path / "long")
    assert "has rows of 3 MiB, and the limit is 1 MiB" in refusal(file)
    assert len(rt.Files(file, columns=["n"]).read()) == len(column)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "lz4"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
@pytest.mark.parametrize("in_lists", [True, False])
def test_an_oversized_value_is_found_in_its_page(tmp_path, compression, version, dictionary, in_lists):
    values = [None, *(b"%d" % n * 40 for n in range(300)), bytes(9000), b"last"]
    rows = pa.table({"a": [[value] for value in values] if in_lists else values})
    pages = {"data_page_size": 2000, "write_batch_size": 20, "data_page_version": version}
    pq.write_table(rows, file := tmp_path / "a", compression=compression, use_dictionary=dictionary, **pages)
    footer = pq.read_metadata(file)
    with pa.OSFile(str(file)) as source:
        find = partial(oversized_value, source, footer.row_group(0).column(0), footer.schema.column(0))
        assert (find(8999), find(9000)) == (9000, 0)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from(["parquet", "arrow", "arrows"]), st.floats(0, 1), st.integers(0, 255))
def test_damage_to_a_header_gives_a_size_or_an_error_that_is_reported(kind, place, byte):
    rows, out = pa.table({"a": ["x" * 50, "y"]}), pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(rows, out, compression="zstd")
    else:
        write_arrow(rows, out, pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream, "zstd")
    damaged = bytearray(whole := out.getvalue())
    damaged[int(place * (60 if kind == "parquet" else len(whole) - 1))] = byte
    if kind == "parquet":
        footer = pq.read_metadata(pa.BufferReader(whole))
        chunk, column = footer.row_group(0).column(0), footer.schema.column(0)
        assert oversized_value(pa.BufferReader(damaged), chunk, column, 50) == 0
    else:
        with suppress(rt.DataError), translate_read_errors("the file"):
            assert all(size >= 0 for _, size in compressed_batches(pa.BufferReader(damaged), kind == "arrow"))


def test_an_image_past_the_limit_is_refused_as_stored_and_as_resized(tmp_path, monkeypatch):
    Image.new("RGB", (2, 2)).save(file := tmp_path / "a.png")
    with pytest.raises(rt.ConfigError, match=r"Files\.image_size is .* past the limit of 256 MiB"):
        rt.Files(file, image_size=(10_000, 10_000)).read()
    monkeypatch.setattr(images, "MAX_ROW_BYTES", 1 << 20)
    file.write_bytes(file.read_bytes() + bytes(1 << 20))
    assert "it is larger than the limit of 1 MiB" in refusal(file)
