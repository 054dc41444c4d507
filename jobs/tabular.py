"""Predict a column's classes from the other columns of a CSV or Parquet file."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt

MAX_CLASSES, MAX_CATEGORIES = 100, 10_000


@dataclass(frozen=True)
class Encoding:
    """How raw columns become model inputs. It is fitted on the training rows and stored with the task."""

    target: str
    classes: list[Any]
    numbers: dict[str, tuple[float, float]]
    """The mean and standard deviation of each numeric column."""
    categories: dict[str, dict[str, int]]
    """The code of each category, from 1 up. Code 0 stands for a missing, rare or new value."""


class Tabular(rt.Task):
    """An MLP over scaled numbers and embedded categories."""

    def __init__(self, encoding: Encoding, lr: float) -> None:
        super().__init__()
        self.encoding, self.lr = encoding, lr
        self.embeddings = nn.ModuleList(
            nn.Embedding(len(each) + 1, 8) for each in encoding.categories.values()
        )
        inputs = 2 * len(encoding.numbers) + 8 * len(encoding.categories)
        self.net = nn.Sequential(
            *(nn.Linear(inputs, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 64), nn.ReLU()),
            nn.Linear(64, len(encoding.classes)),
        )

    def collate(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        encoding = self.encoding
        batch: dict[str, Any] = {"numbers": [], "categories": []}
        for name, (mean, std) in encoding.numbers.items():
            scaled = torch.tensor((as_numbers(columns[name]) - mean) / std, dtype=torch.get_default_dtype())
            # Flag missing values, or the model would mistake them for the mean.
            known = scaled.isfinite()
            batch["numbers"].append(torch.stack([scaled.where(known, 0).clamp(-10, 10), ~known], 1))
        for name, codes in encoding.categories.items():
            batch["categories"].append(
                torch.tensor([codes.get(as_category(value), 0) for value in columns[name]])
            )
        if encoding.target in columns:  # Rows to predict may have no target.
            labels = {as_category(name): label for label, name in enumerate(encoding.classes)}
            batch["target"] = torch.tensor(
                [labels.get(as_category(value), -1) for value in columns[encoding.target]]
            )
        return batch

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        embedded = [embed(codes) for embed, codes in zip(self.embeddings, batch["categories"], strict=True)]
        return self.net(torch.cat([*batch["numbers"], *embedded], 1))

    def compute_loss(self, batch: dict[str, Any]) -> dict[str, Any]:
        logits, target = self(batch), batch["target"]
        if (target < 0).any():
            raise rt.DataError(f"Some rows have none of the classes {self.encoding.classes}. Leave them out.")
        return {
            "loss": F.cross_entropy(logits, target),
            "auroc": (logits, target),
            "accuracy": (logits, target),
        }

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        probability, best = self(batch).softmax(1).max(1)
        return {
            "prediction": [self.encoding.classes[index] for index in best.tolist()],
            "probability": probability,
        }

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def configure_metrics(self) -> dict[str, Any]:
        from torchmetrics import AUROC, Accuracy

        count = len(self.encoding.classes)
        return {
            "auroc": AUROC("multiclass", num_classes=count, average="weighted"),
            "accuracy": Accuracy("multiclass", num_classes=count),
        }


def as_category(value: Any) -> str:
    """Give "01234", 1234 and 1234.0 the same name, since another reader may parse the column as numbers."""
    try:
        return repr(float(value))
    except (TypeError, ValueError):
        return str(value)


def as_numbers(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "mM":
        return (column - np.zeros((), column.dtype)) / np.timedelta64(1, "s")
    return column.astype(float)


def learn_encoding(train: pa.Table, target: str) -> Encoding:
    numbers, categories = {}, {}
    for name in (name for name in train.column_names if name != target):
        values = train[name].drop_null().to_numpy()
        if values.dtype.kind in "biufmM" or pa.types.is_decimal(train[name].type):
            finite = as_numbers(values)[np.isfinite(as_numbers(values))]
            numbers[name] = (float(finite.mean()), float(finite.std()) or 1.0) if len(finite) else (0.0, 1.0)
        else:
            names, counts = np.unique(np.array(list(map(as_category, values)), object), return_counts=True)
            common = [
                names[at] for at in np.argsort(-counts, kind="stable")[:MAX_CATEGORIES] if counts[at] > 1
            ]
            categories[name] = {value: code for code, value in enumerate(common, start=1)}
    return Encoding(target, sorted(pc.unique(train[target]).to_pylist()), numbers, categories)


def split(table: pa.Table, target: str, ignore: tuple[str, ...]) -> tuple[pa.Table, pa.Table]:
    """Split the rows into training and validation data, holding out a fifth of each class."""
    if unknown := [name for name in (target, *ignore) if name not in table.column_names]:
        raise rt.DataError(f"The file has no column {unknown[0]!r}, only {table.column_names}.")
    known = table.drop_columns(list(set(ignore) - {target})).filter(
        ~pc.field(target).is_null(nan_is_null=True)
    )
    if len(known) < len(table):
        print(f"Leaving out {len(table) - len(known):,} rows that have no {target}.")
    classes, labels = np.unique(known[target].to_numpy(), return_inverse=True)
    if not 2 <= len(classes) <= MAX_CLASSES or known.num_columns < 2:
        raise rt.DataError(
            f"{target!r} has {len(classes):,} different values, beside {known.num_columns - 1} other columns. "
            f"This job needs a target with 2 to {MAX_CLASSES} classes, and a column to predict it from."
        )
    shuffled, is_valid = np.random.RandomState(0).permutation(len(known)), np.zeros(len(known), bool)
    for label in range(len(classes)):
        is_valid[shuffled[labels[shuffled] == label][1::5]] = True
    return known.filter(~is_valid), known.filter(is_valid)


def main(
    file: str,
    target: str,
    ignore: tuple[str, ...] = (),
    categories: tuple[str, ...] = (),
    lr: float = 3e-3,
    patience: int = 5,
    plan: rt.Plan = rt.Plan(batch_size=256, micro_batch_size=64, epochs=100),
    cluster: rt.Cluster = rt.Cluster(workers=1),
    run: rt.Run = rt.Run(monitor="valid/auroc", mode="max"),
) -> rt.Result:
    """Train a classifier until its AUROC stops rising.

    Args:
        file: A CSV or Parquet file that fits in memory.
        target: The column to predict.
        ignore: Columns to leave out, such as ones that give the target away.
        categories: Columns whose numbers are only names, such as postal codes.
        lr: The learning rate.
        patience: Validations without a better AUROC after which to stop.
    """
    table = rt.Files(file, types=dict.fromkeys([*categories, *ignore], "string")).read()
    train, valid = split(table, target, ignore)
    task = partial(Tabular, learn_encoding(train, target), lr)
    stop = rt.EarlyStopping("valid/auroc", patience, mode="max")
    run = replace(run, params={"target": target, **run.params})
    return rt.fit(task, train, valid, plan=plan, cluster=cluster, run=run, callbacks=[stop])


if __name__ == "__main__":
    rt.launch(main)
