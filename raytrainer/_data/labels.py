"""Finds the class names behind a data set's label numbers, and checks that two data sets agree on them."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from raytrainer._core.errors import DataError

log = logging.getLogger(__name__)

ClassNames = Mapping[str, Sequence[str]]
"""For each label column, the class names in the order of their numbers."""


def names_in_dataset(dataset: Any) -> ClassNames:
    """Returns the class names of a Hugging Face or torchvision data set, also in a `Subset` or `ConcatDataset`."""
    if hasattr(features := getattr(dataset, "features", None), "arrow_schema"):
        return names_in_schema(features.arrow_schema)  # type: ignore[union-attr]
    numbers, classes = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    # A target transform may renumber the classes.
    if getattr(dataset, "target_transform", None):
        return {}
    if isinstance(numbers, Mapping):
        by_number = {number: str(name) for name, number in numbers.items() if isinstance(number, int)}
        names = [by_number[number] for number in range(len(numbers)) if number in by_number]
        return {"label": names} if names and len(names) == len(numbers) else {}
    if isinstance(classes, list | tuple) and classes and all(isinstance(name, str) for name in classes):
        return {"label": list(classes)}
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return names_in_dataset(dataset.dataset)
    parts = dataset.datasets if hasattr(dataset, "cumulative_sizes") else ()
    return merged(
        [(f"part {n} of the ConcatDataset", names_in_dataset(part)) for n, part in enumerate(parts)]
    )


def names_in_schema(schema: pa.Schema) -> ClassNames:
    """Returns the class names that Hugging Face stores in the metadata of its Parquet and Arrow files."""
    with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {column: _names_in_feature(feature) for column, feature in features.items()}
        return {column: names for column, names in found.items() if names and column in schema.names}
    return {}


def merged(parts: Sequence[tuple[str, ClassNames]]) -> ClassNames:
    """Merges the class names of a data set's parts, and raises if they disagree. Each part has a name for errors."""
    longest: dict[str, tuple[str, Sequence[str]]] = {}
    for part, columns in parts:
        for column, names in columns.items():
            other, known = longest.setdefault(column, (part, names))
            _check_names(column, names, part, known, other)
            longest[column] = (part, names) if len(names) > len(known) else (other, known)
    return {column: names for column, (_, names) in longest.items()}


def check_labels(own: ClassNames, training: ClassNames, label: str) -> None:
    """Raises if a label number means another class than it did in training.

    Columns are paired by name. If each side has only one label column, its name doesn't matter.
    """
    for column, names in own.items():
        only = next(iter(training.values())) if len(own) == len(training) == 1 else ()
        _check_names(column, names, f"the {label} data", training.get(column, only), "the training data")


def _check_names(column: str, names: Sequence[str], side: str, known: Sequence[str], other: str) -> None:
    pairs = enumerate(zip(names, known, strict=False))
    if (number := next((number for number, (name, usual) in pairs if name != usual), None)) is None:
        return
    cause = f"The {column} {number} means {names[number]!r} in {side}, but {known[number]!r} in {other}."
    # The names may be spelled differently, or the classes may differ on purpose, as in retrieval.
    if set(names).isdisjoint(known):
        log.warning("%s They have no class name in common, so their numbers are taken as they are.", cause)
        return
    raise DataError(
        f"{cause} Give both the same classes in the same order. Images that are passed as a folder's path get "
        "the training data's labels."
    )


def _names_in_feature(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _names_in_feature(feature[0])
    if feature.get("_type") == "ClassLabel":
        return [str(name) for name in feature["names"]]
    return _names_in_feature(feature["feature"]) if "feature" in feature else []
