"""A logged model's signature, and what MLflow lets through under it."""

import datetime
import json

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from mlflow.pyfunc import scoring_server

import raytrainer as rt
from raytrainer._data.columns import to_numpy
from support.pool import split_settings
from support.tasks import Mlp, table

NOON = datetime.datetime(2020, 1, 1, 12)
INPUTS = ["x", "image", "size", "count", "city", "zip", "flag", "time"]


class Echo(Mlp):
    """Also predicts what `collate` was given."""

    def collate(self, columns):
        seen = [
            {name: [str(np.asarray(columns[name][row]).dtype), str(columns[name][row])] for name in INPUTS}
            for row in range(len(columns["x"]))
        ]
        batch = super().collate({name: columns[name] for name in ("x", "y") if name in columns})
        return batch | {"seen": list(map(json.dumps, seen))}

    def predict_step(self, batch):
        logits = self.net(batch["x"])
        return {"logits": logits.float(), "label": logits.argmax(1), "seen": batch["seen"]}


class Reader(Mlp):
    def compute_loss(self, batch):
        return self.predict_step(batch)["score"].square().mean()

    def predict_step(self, batch):
        lengths = torch.tensor([len(text) for text in batch["text"]])
        return {"length": lengths, "score": self.net(lengths[:, None] * torch.ones(5))[:, 0]}


def mixed_table(rows=12):
    return pa.table(
        {
            "x": list(np.linspace(0, 1, 5 * rows, dtype=np.float32).reshape(rows, 5)),
            "image": pa.array([[[1, 2], [3, 4]]] * rows, pa.list_(pa.list_(pa.uint8()))),
            "size": pa.array([0.1] * rows, pa.float32()),
            "count": pa.array(range(rows), pa.int32()),
            "city": ["Oslo"] * rows,
            "zip": ["1234"] * rows,
            "flag": [True] * rows,
            "time": pa.array([NOON] * rows, pa.timestamp("s")),
            "y": [0] * rows,
        }
    )


@pytest.fixture(scope="module")
def log_model(tmp_path_factory, new_mlflow_database):
    def log_model(task, data, fit=None, **settings):
        folder = tmp_path_factory.mktemp("model")
        settings |= {"track": True, "tracking_uri": new_mlflow_database(folder / "db"), "log_model": True}
        if fit:
            fit(task, data, steps=1, **settings)
        else:
            rt.fit(task, data, **split_settings(folder, settings | {"steps": 1, "log_checkpoints": "none"}))
        (file,) = folder.rglob("MLmodel")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)  # this restores the path, to which MLflow adds the model's code
            return mlflow.pyfunc.load_model(str(file.parent))

    return log_model


@pytest.fixture(scope="module")
def model(log_model):
    return log_model(Echo, mixed_table())


def described(schema):
    return {each["name"]: (each["type"], each["required"]) for each in schema.to_dict()}


def as_trained(rows):
    columns = {name: to_numpy(rows[name].combine_chunks()) for name in rows.column_names}
    return Echo().collate(columns)["seen"]


def test_the_signature_has_inputs_and_outputs_and_the_label_is_optional(model):
    required = dict.fromkeys(INPUTS, ("any", True))
    assert described(model.metadata.signature.inputs) == required | {"y": ("any", False)}
    outputs = "['logits': Array(float) (required), 'label': long (required), 'seen': string (required)]"
    assert str(model.metadata.signature.outputs) == outputs


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("form", ["lists", "arrays", "an array for each row", "frame", "other types"])
def test_the_task_gets_the_types_that_it_was_trained_on(model, form, count):
    rows = mixed_table().drop_columns("y").slice(0, count)
    lists = rows.to_pydict()
    given = {
        "lists": lists,
        "arrays": {name: np.array(column) for name, column in lists.items()},
        "an array for each row": lists | {"image": list(np.array(lists["image"]))},
        "frame": rows.to_pandas(),
        "other types": lists | {"zip": [1234] * count, "count": list(map(float, lists["count"]))},
    }
    assert list(model.predict(given[form])["seen"]) == as_trained(rows)


def test_whole_numbers_pass_for_floats_and_categories_for_text(model):
    rows = mixed_table(2).set_column(2, "size", pa.array([2, 3], pa.float32()))
    for given in (
        rows.to_pydict() | {"size": [2, 3]},
        rows.to_pandas().astype({"size": "int64", "city": "category"}),
    ):
        assert list(model.predict(given)["seen"]) == as_trained(rows)


def test_a_request_to_mlflows_server_is_answered(model):
    rows = mixed_table().slice(0, 2)
    columns = rows.to_pydict() | {"time": [NOON.isoformat()] * 2}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for body in ({"inputs": columns}, {"dataframe_records": records}):
        answer = scoring_server.invocations(
            json.dumps(body), "application/json", model, model.metadata.get_input_schema()
        )
        assert [row["seen"] for row in json.loads(answer.response)["predictions"]] == as_trained(rows)


def test_a_frame_keeps_its_index_and_missing_values_arrive_as_in_training(model):
    whole = mixed_table(1)
    rows = pa.concat_tables([whole, whole.select(["x", "image", "zip"])], promote_options="default")
    answer = model.predict(rows.to_pandas().set_axis([7, 3]))
    assert list(answer.index) == [7, 3]
    assert list(answer["seen"]) == as_trained(rows)


def test_a_value_that_does_not_fit_the_trained_type_is_not_changed(model):
    given = mixed_table(1).to_pydict() | {"count": [2.5], "image": [[[1, 2], [3, 300]]]}
    seen = json.loads(model.predict(given)["seen"][0])
    assert (seen["count"], seen["image"][0]) == (["float64", "2.5"], "int64")


def test_a_dict_of_text_is_as_many_rows_as_it_has_texts(log_model, fit):
    model = log_model(Reader, pa.table({"text": ["some text"] * 12}), fit, workers=2)
    assert described(model.metadata.signature.inputs) == {"text": ("any", True)}
    for texts in (["a", "bcd"], ["ab"]):
        for given in ({"text": texts}, pd.DataFrame({"text": texts})):
            assert list(model.predict(given)["length"]) == list(map(len, texts))


def test_a_task_that_predicts_from_other_columns_is_logged_without_a_signature(log_model, caplog):
    class Generator(Mlp):
        def predict_step(self, batch):
            return {"logits": self.net(batch["noise"])}

    model = log_model(Generator, table())
    assert model.metadata.signature is None
    assert len(model.predict({"noise": np.eye(5)})) == 5
    assert caplog.text.count("gets no signature") == 1
    assert "KeyError: 'noise'" in caplog.text


def test_columns_that_mlflow_cannot_describe_do_not_lose_the_model(log_model, caplog):
    class Empty(Mlp):
        def predict_step(self, batch):
            return {"found": [{}] * len(batch["x"])}

    assert log_model(Empty, table()).metadata.signature is None
    assert caplog.text.count("gets no signature") == 1
