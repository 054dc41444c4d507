"""JSON files give the values that Python's json module reads."""

import gzip
import json
from contextlib import suppress
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raytrainer as rt
from raytrainer._data.formats import encoding, limits, text
from raytrainer._data.formats.json import rows as json_rows
from support.batches import batches_of

seeded = settings(derandomize=True, deadline=None, database=None)


def as_lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        for number, content in enumerate(contents):
            written = content if isinstance(content, str) else as_lines(content)
            (tmp_path / f"{number}.json").write_text(written, "utf-8")
        return rt.Files(tmp_path / "*.json", **options).read()

    return read


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_array_of_objects_gives_its_rows(tmp_path, indent, encoding):
    rows = [{"instruction": f'Say "é{n}" ]}},\n', "input": "", "ids": [n, 1]} for n in range(3)]
    content = " \n" + json.dumps(rows, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(content.encode(encoding))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(content.encode(encoding)))
    (tmp_path / "c.json").write_text("[ ]")
    assert rt.Files(tmp_path).read().to_pylist() == rows * 2


def test_the_limit_of_a_row_holds_for_an_arrays_elements_and_not_for_its_line(read, monkeypatch):
    for module in (encoding, json_rows, limits, text):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1 << 20)
    rows = [{"text": "x" * 300_000}] * 8
    assert read(json.dumps(rows)).to_pylist() == rows
    with pytest.raises(rt.DataError, match=r"0\.json, line 5: the row is longer than the limit"):
        read(json.dumps([rows[0], {"text": "x" * 3_000_000}], indent=1))


def test_objects_keep_their_own_keys_if_their_type_is_json(read, fit, tmp_path, caplog):
    rows = [{"args": {"x": 0}}, {"args": {"speed": 0.5, "to": [1, 2.0]}}, {"args": None}, {"args": {}}]
    assert as_lines(read(rows, types={"args": "json"}).to_pylist()) == as_lines(rows)
    assert not caplog.text
    (batch,) = batches_of(fit, rt.Files(tmp_path / "0.json", types={"args": "json"}))
    assert json.dumps(batch["args"]) == json.dumps([row["args"] for row in rows])
    assert read(rows)["args"][0].as_py() == {"x": 0, "speed": None, "to": None}
    assert "rt.Files(types={'args': 'json'}) gives them as they are written" in caplog.text


@pytest.mark.parametrize(
    "values",
    [
        ["hello", [{"type": "image"}, {"text": "hi"}]],
        [[{"content": "hello"}], [{"content": [{"text": "hi"}]}]],
        [1, True],
        [[1, 2], [1, "two"]],
        [[[1]], [1]],
        [{}, []],
    ],
)
@pytest.mark.parametrize("apart", [False, True])
def test_a_column_of_mixed_kinds_arrives_as_it_is_written(read, caplog, values, apart):
    rows = [{"n": n, "content": value} for n, value in enumerate(values)]
    table = read(rows[:1], rows[1:]) if apart else read(rows)
    assert as_lines(table.to_pylist()) == as_lines(rows)
    (warning,) = caplog.messages
    assert ("1.json, line 1: 'content' has" if apart else "0.json, line 2: 'content' has") in warning


def test_types_follow_from_all_lines_and_a_change_is_placed(read, caplog):
    rows = [{"n": 1, "day": "2024-01-01", "odd": 1, "pad": "x" * 200}] * 6000
    rows += [{"n": 0.5, "day": "soon", "odd": "one", "late": [1]}]
    table = read("\n\n".join(map(json.dumps, rows)), columns=["n", "day", "odd", "late"])
    assert (table["n"].type, table["day"].type) == (pa.float64(), pa.string())
    assert table.take([0]).to_pylist() == [{"n": 1, "day": "2024-01-01", "odd": 1, "late": None}]
    assert table[6000:].to_pylist() == rows[6000:]
    assert "line 12,001: 'odd' has text where it had a number" in caplog.text


def test_missing_names_texts_and_numbers(read):
    rows = [{"n": 1, "s": "a", "b": True}, {"n": "n/a", "s": "n/a", "b": True}, {"n": -999.0, "s": "NA"}]
    table = read(rows, missing=["n/a", "-999", "1.5"])
    assert table.to_pydict() == {"n": [1, None, None], "s": ["a", None, "NA"], "b": [True, True, None]}
    assert table["n"].type == pa.int64()
    assert read(rows, missing=["1"], columns=["b"])["b"].to_pylist() == [True, True, None]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([7, "A7", None], "string", ["7", "A7", None]),
        ([7, "8"], "int32", [7, 8]),
        ([2**64 - 1, 1], "uint64", [2**64 - 1, 1]),
        ([2**53 + 1, 0.5], "float64", [2.0**53, 0.5]),
        ([[2**53 + 1], [0.5]], "json", [[2**53 + 1], [0.5]]),
        (["\ud83d"], "json", ["\ud83d"]),
    ],
)
def test_a_stated_type_settles_what_the_values_leave_open(read, values, kind, expected):
    rows = [{"a": value, "b": 0} for value in values]
    assert read(rows, types={"a": kind})["a"].to_pylist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('null\n{"a": 1}', "line 1: 'null' is no whole JSON object"),
        (f'{{"a": 1.5}}\n{{"a": {2**53 + 1}}}', "line 2: 'a' has 9007199254740993"),
        (f'{{"a": {{"b": [1.5]}}}}\n{{"a": {{"b": [1, {2**53 + 1}]}}}}', "line 2: 'a' has 9007199254740993"),
        (f'{{"a": {10**400}}}', "line 1: 'a' has 1000"),
        ('{"a": "x"}\n{"a": "\\ud83d"}\n{"a": "y"}', "line 2: .* can't be read: .* with 'json'"),
        ('{"a": {"0": 1, "1": 2}}', "line 1: this is one JSON document"),
        ('[{"a": 1},\n]', "line 2: the array has a comma after its last object"),
        ('[{"a": 1},\n2]', "line 2: '2]' is no whole JSON object"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the array needs ',' or ']' before the file's end"),
        ('[{"a": 1},\n{"a": "cut', "line 2: .* is no whole JSON object. Replace the file if it is cut short"),
        ('[{"a": 1,\n"b": oops, "c": "and some more"}]', "line 2: 'oops.* is no valid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: the file goes on after its array"),
    ],
)
def test_json_that_would_be_misread_is_refused(read, content, message):
    with pytest.raises(rt.DataError, match=rf"0\.json, {message}"):
        read(content)


def test_files_may_lack_each_others_keys_and_hold_lists_of_nulls(read):
    table = read('{"a": [null, null]}\n{"a": []}', ' {"b": 1}')
    assert table.to_pydict() == {"a": [[None, None], [], None], "b": [None, None, 1]}


scalars = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False)
values = st.recursive(
    scalars | st.text('a"\\]},\n😀', max_size=4) | st.just("2024-01-01"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)
tables = st.lists(values.map(lambda value: {"n": 0, "a": value}), min_size=1, max_size=4)


def without_gaps(value):
    if isinstance(value, dict):
        return {key: without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(without_gaps, value))
    return str(value) if isinstance(value, bool) else value  # or True would equal 1


@settings(seeded, max_examples=200)
@given(
    tables,
    st.sampled_from([as_lines, json.dumps, lambda rows: json.dumps(rows, indent=1)]),
    st.integers(1, 40),
)
def test_whatever_pythons_writer_writes_comes_back_wherever_it_is_cut(tmp_path_factory, rows, write, chunk):
    (file := tmp_path_factory.getbasetemp() / "written.json").write_text(write(rows))
    with patch.object(text, "TABLE_BYTES", chunk), patch.object(json_rows, "TABLE_BYTES", chunk):
        assert as_lines(rt.Files(file, types={"a": "json"}).read().to_pylist()) == as_lines(rows)
        assert without_gaps(rt.Files(file).read().to_pylist()) == without_gaps(rows)


@settings(seeded, max_examples=200)
@given(tables, st.data())
def test_a_damaged_array_is_read_as_the_json_module_reads_it_or_refused(tmp_path_factory, rows, data):
    whole = json.dumps(rows)
    start = data.draw(st.integers(1, len(whole)))
    damage = data.draw(st.text('[]{},:" 1\n', max_size=2))
    content = whole[:start] + damage + whole[start + data.draw(st.integers(0, 3)) :]
    (file := tmp_path_factory.getbasetemp() / "damaged.json").write_text(content)
    found = expected = None
    with suppress(rt.DataError):
        found = rt.Files(file, columns=["a"], types={"a": "json"}).read()["a"].to_pylist()
    with suppress(AttributeError, ValueError):
        if any("a" in row.keys() for row in json.loads(content)):  # noqa: SIM118
            expected = [row.get("a") for row in json.loads(content)]
    assert found == expected
