"""Records how the training data was read, so that other splits are read the same way.

A small split may lack a class, a missing value or a fraction, and by itself would get other labels or types.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

_NOTES_KEY = "_reading"
"""The key of the part of a fingerprint that only describes the data. A resume doesn't compare that part."""

_COMPARED = ("classes", "texts", "floats", "gaps")


@dataclass(frozen=True)
class TrainingSchema:
    """The training data's class names, column types and parsing choices. It is stored in the fingerprint."""

    classes: Sequence[str] = ()
    """The image folders, in the order of their labels."""
    texts: Sequence[str] = ()
    """The CSV columns that were read as text."""
    floats: Sequence[str] = ()
    """The CSV and JSON columns that were read as floats."""
    gaps: Sequence[str] = ()
    """The spellings of a missing value that occurred in numeric CSV columns."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each label column, the class names that the data set itself declares."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Each column's Arrow type name, or "pixels" for arrays of uint8. A list has the type of its items."""
    stated: Sequence[str] = ()
    """The columns that `Files.types` names."""
    missing: Sequence[str] | None = None
    """The value of `Files.missing`."""
    decimal_commas: Sequence[str] = ()
    """The delimiters of the CSV files whose decimal mark is a comma."""

    @classmethod
    def of(cls, fingerprint: Mapping[str, Any]) -> Self:
        known = {**fingerprint, **fingerprint.get(_NOTES_KEY, {})}
        return cls(**{each.name: known[each.name] for each in fields(cls) if each.name in known})

    @property
    def class_names(self) -> Mapping[str, Sequence[str]]:
        """The class names of each label column, whether they came from folders or from the data set."""
        return {"label": self.classes} if self.classes else self.labels

    def to_fingerprint(self) -> dict[str, Any]:
        """Returns the entries that this schema adds to a fingerprint. `of` reads them back."""
        notes = {
            "labels": {column: list(names) for column, names in self.labels.items()},
            "types": dict(self.types),
            "stated": list(self.stated),
            "missing": None if self.missing is None else list(self.missing),
            "decimal_commas": list(self.decimal_commas),
        }
        compared = {name: list(getattr(self, name)) for name in _COMPARED if getattr(self, name)}
        return {**compared, _NOTES_KEY: notes}


def without_notes(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a fingerprint that identifies the data."""
    return {key: value for key, value in fingerprint.items() if key != _NOTES_KEY}
