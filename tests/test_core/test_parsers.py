"""Any input to a parser of ours gives the right value, or one of our errors."""

import collections
import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import raytrainer as rt
from raytrainer._checkpoint.extract import as_part
from raytrainer._checkpoint.format import Checkpoint, _checksum_of_json
from raytrainer._checkpoint.parts import Parts, serialize
from raytrainer._core import codec
from raytrainer._core.settings import Interval
from raytrainer._core.state import Alias, Rows, fetch_whole
from raytrainer._core.storage import Location
from raytrainer._core.tensorfile import LENGTH_BYTES, header_of, pack

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
STORED = max((Path(__file__).parents[1] / "stored" / "format-1" / "checkpoints").iterdir())
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64]

texts = st.text(st.characters(exclude_categories=()), max_size=5)
jsons = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | texts
    | st.sampled_from(["../x", "load", -1, 10**30]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


@st.composite
def tensors(draw, dtypes=DTYPES):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    tensor = torch.arange(math.prod(shape)).reshape(shape).to(draw(st.sampled_from(dtypes)))
    return tensor.permute(draw(st.permutations(range(len(shape)))))


keys = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts | st.binary(max_size=3),
    lambda inner: st.tuples(inner, inner),
    max_leaves=2,
)
states = st.recursive(
    keys
    | st.floats()
    | tensors([*DTYPES, torch.complex64])
    | numpy_st.arrays(
        numpy_st.floating_dtypes() | numpy_st.integer_dtypes(), numpy_st.array_shapes(min_dims=0)
    )
    | st.sampled_from([torch.float16, torch.device("cpu"), torch.Size([2]), np.float32(1), Path("a"), {1}]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.lists(inner, max_size=2).map(lambda items: collections.deque(items, 3))
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=6,
)


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    elif isinstance(expected, dict):
        assert_identical(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    else:
        assert repr(found) == repr(expected)


def mutated(data, tree):
    """A copy of a JSON tree in which one node is replaced, or is gone."""
    if isinstance(tree, list | dict) and tree and data.draw(st.integers(0, 9)):
        copy = tree.copy()
        place = data.draw(st.sampled_from(range(len(tree)) if isinstance(tree, list) else list(tree)))
        if data.draw(st.integers(0, 9)):
            copy[place] = mutated(data, tree[place])
        else:
            del copy[place]
        return copy
    return data.draw(jsons)


def damaged(data, content):
    start = data.draw(st.integers(0, len(content)))
    stop = data.draw(st.sampled_from([start, start + 1, len(content)]))
    return content[:start] + data.draw(st.binary(max_size=3)) + content[stop:]


def with_header(content, change):
    raw = header_of(content)
    text = json.dumps(change(json.loads(raw[LENGTH_BYTES:]))).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + content[len(raw) :]


@seeded
@given(states)
@example({"\ud800": torch.ones(1), "a": {"b": torch.ones(1)}, "a/b": torch.zeros(1)})
@example(torch.tensor([1j]).conj())
def test_state_comes_back_as_it_was(state):
    assert_identical(codec.loads(codec.dumps(state, "state")), state)
    assert_identical(fetch_whole(Parts.of(bytes(serialize({("key",): state}))), [("key",)])["key",], state)


def looped():
    (items := []).append(items)
    return items


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        looped,
        lambda: range(3),
        lambda: np.array(["text"]),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.empty(1, device="meta"),
        lambda: torch.empty(1, dtype=torch.uint4),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    ],
)
def test_state_that_could_not_come_back_is_refused(make):
    with pytest.raises(rt.TaskError, match="Can't save state"):
        codec.dumps(make(), "state")


@seeded
@given(st.data())
def test_garbled_state_gives_no_error_but_ours(data):
    def garble(header):
        return header | {
            "__metadata__": {"value": json.dumps(mutated(data, json.loads(header["__metadata__"]["value"])))}
        }

    content = codec.dumps({"a": [torch.ones(2), np.ones(2), torch.float16, b"x", {1}, Path("a")]}, "state")
    with suppress(rt.CheckpointError):
        codec.loads(damaged(data, content) if data.draw(st.booleans()) else with_header(content, garble))
    with pytest.raises(rt.CheckpointError):
        codec.loads(content[: data.draw(st.integers(0, len(content) - 1))])


@seeded
@given(st.dictionaries(st.text("ab/'\"\\é", min_size=1), tensors(), max_size=4))
def test_the_library_reads_the_tensor_files_that_we_write(named):
    torch.testing.assert_close(safetensors.torch.load(bytes(pack(named, {"a": "b"}))), named, atol=0, rtol=0)


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_rows_come_back_from_any_chunks(sizes, data):
    whole = torch.arange(2.0 * sum(sizes)).reshape(-1, 2)
    chunks = {sum(sizes[:at]): chunk for at, chunk in enumerate(whole.split(sizes))}
    parts = Parts.of(bytes(serialize({("w",): Rows(len(whole), chunks)})))
    start = data.draw(st.integers(0, len(whole) - 1))
    want = ("w",), range(start, data.draw(st.integers(start + 1, len(whole))))
    assert parts.fetch([want])[want].equal(whole[want[1].start : want[1].stop])


@settings(seeded, max_examples=800)
@given(st.data())
def test_a_garbled_tensor_header_gives_no_error_but_ours(data):
    def garble(header):
        if data.draw(st.booleans()):
            return mutated(data, header)
        ((key, index),) = header["__metadata__"].items()
        return header | {"__metadata__": {key: json.dumps(mutated(data, json.loads(index)))}}

    rows = Rows(4, {0: torch.ones(1, 2), 1: torch.ones(3, 2)})
    content = bytes(serialize({("m", "a"): rows, ("m", "b"): Alias(("m", "a")), ("m", "c"): [torch.ones(1)]}))
    with suppress(rt.CheckpointError):
        parts = Parts.of(
            with_header(content, garble) if data.draw(st.integers(0, 4)) else damaged(data, content)
        )
        if data.draw(st.booleans()):
            fetch_whole(parts, parts.under("m"))
        else:
            list(as_part(parts, parts.under("m")))
    with pytest.raises(rt.CheckpointError):
        Parts.of(content[: data.draw(st.integers(0, len(header_of(content).rstrip()) - 1))])


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("parsers") / "copy")


def read_all(folder):
    checkpoint = Checkpoint.open(Location.parse(folder))
    checkpoint.verify()
    saved = checkpoint.state()
    return checkpoint.manifest, checkpoint.history(), fetch_whole(saved, saved.under("model"))


@seeded
@given(st.data())
def test_a_damaged_manifest_is_never_taken_for_another(copy, data):
    original = (STORED / "manifest.json").read_bytes()
    (copy / "manifest.json").write_bytes(damaged(data, original))
    with suppress(rt.CheckpointError):
        assert (
            Checkpoint.open(Location.parse(copy)).manifest == Checkpoint.open(Location.parse(STORED)).manifest
        )


@seeded
@given(st.data())
def test_an_edited_manifest_with_a_right_checksum_gives_the_same_weights_or_our_error(copy, data):
    body = json.loads((STORED / "manifest.json").read_text())
    del body["checksum"]
    if isinstance(body := mutated(data, body), dict):
        body["checksum"] = _checksum_of_json(body)
    (copy / "manifest.json").write_text(json.dumps(body))
    with suppress(rt.CheckpointError):
        torch.testing.assert_close(read_all(copy)[2], read_all(STORED)[2], atol=0, rtol=0)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[" * 100_000, b'{"checksum": "", "version": Infinity}'])
def test_a_manifest_that_trips_the_json_parser_is_damage(copy, content):
    (copy / "manifest.json").write_bytes(content)
    with pytest.raises(rt.CheckpointError, match="garbled"):
        read_all(copy)


UNITS = {
    "": ("steps", 1),
    "steps": ("steps", 1),
    "Epoch": ("epochs", 1),
    "m": ("seconds", 60),
    "h": ("seconds", 3600),
}


@seeded
@given(st.integers(1, 10**20), st.sampled_from(["", " ", "  "]), st.sampled_from(list(UNITS)))
def test_an_interval_is_its_number_times_its_unit(count, gap, word):
    unit, factor = UNITS[word]
    expected = pytest.approx(count * factor) if unit == "seconds" else count
    assert vars(Interval.parse(f"{count}{gap}{word}")) == {"count": expected, "unit": unit}


@seeded
@given(jsons | st.text("0123456789.-e smh²٣\n", max_size=6))
@example("0." + "0" * 400 + "1s")
def test_any_interval_is_positive_or_refused(value):
    with suppress(rt.ConfigError):
        assert Interval.parse(rt.Run(log_every=value).log_every).count > 0
