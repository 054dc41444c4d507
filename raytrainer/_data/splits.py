"""Reads validation, evaluation and prediction data with the training data's labels and types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrainer._data.catalog import Catalog
from raytrainer._data.feed import IndexedFeed
from raytrainer._data.files import FileCatalog, Listed
from raytrainer._data.images import ImageCatalog
from raytrainer._data.labels import check_labels
from raytrainer._data.sources import Source
from raytrainer._data.training_schema import TrainingSchema
from raytrainer._data.value_types import check_types


def read_like(source: Source, fingerprint: Mapping[str, Any]) -> Source:
    """What the source leaves open is settled as in the training data that has this fingerprint."""
    training = TrainingSchema.of(fingerprint)
    if isinstance(source, Listed):
        return replace(source, training_schema=training)
    return source.following(training) if isinstance(source, FileCatalog | ImageCatalog) else source


def held_to(feed: IndexedFeed, fingerprint: Mapping[str, Any], label: str) -> IndexedFeed:
    """Checks an open split against the training data, and has its numbers converted as they are loaded."""
    own = TrainingSchema.of(feed.fingerprint())
    feed.types = _expected_types(own, TrainingSchema.of(fingerprint), label)
    check_types(own.types, feed.types, label)
    return feed


def for_prediction(source: Source, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the labels, and gives the fingerprint that each predictor holds its rows to."""
    own = source.training_schema if isinstance(source, Catalog) else TrainingSchema()
    if isinstance(source, Listed):
        own = TrainingSchema(stated=list(source.options.types))
    return TrainingSchema(types=_expected_types(own, TrainingSchema.of(fingerprint), "prediction")).facts()


def _expected_types(own: TrainingSchema, training: TrainingSchema, label: str) -> dict[str, str]:
    """A column whose type the user states for this split is left as it is."""
    check_labels(
        {c: names for c, names in own.class_names.items() if c not in own.stated}, training.class_names, label
    )
    return {name: kind for name, kind in training.types.items() if name not in own.stated}
