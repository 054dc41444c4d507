"""How the training data was read, so that other splits are read alike.

By itself a small split may lack a class, a gap or a fraction, and would get other labels or types.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

NOTES = "_reading"
"""The part of a fingerprint that describes the data but doesn't identify it, so a resume doesn't compare it."""

_COMPARED = ("classes", "texts", "floats", "gaps")


@dataclass(frozen=True)
class TrainingSchema:
    classes: Sequence[str] = ()
    """The image folders, in the order of their labels."""
    texts: Sequence[str] = ()
    """The columns of a text format that hold text."""
    floats: Sequence[str] = ()
    gaps: Sequence[str] = ()
    """What stood for a missing number."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By column, the names that a data set gives to its label numbers."""
    types: Mapping[str, str] = field(default_factory=dict)
    """By column, the Arrow type of its values, or "pixels" for arrays of bytes. Lists count as what they hold."""
    stated: Sequence[str] = ()
    """The columns that `Files.types` names."""
    missing: Sequence[str] | None = None
    """`Files.missing`."""
    decimal_commas: Sequence[str] = ()
    """The delimiters of the CSV files whose decimal mark is a comma."""

    @classmethod
    def of(cls, fingerprint: Mapping[str, Any]) -> Self:
        known = {**fingerprint, **fingerprint.get(NOTES, {})}
        return cls(**{each.name: known[each.name] for each in fields(cls) if each.name in known})

    @property
    def class_names(self) -> Mapping[str, Sequence[str]]:
        """By column, whatever kind of source gave them."""
        return {"label": self.classes} if self.classes else self.labels

    def facts(self) -> dict[str, Any]:
        """Its part of a fingerprint."""
        notes = {
            "labels": {column: list(names) for column, names in self.labels.items()},
            "types": dict(self.types),
            "stated": list(self.stated),
            "missing": None if self.missing is None else list(self.missing),
            "decimal_commas": list(self.decimal_commas),
        }
        compared = {name: list(getattr(self, name)) for name in _COMPARED if getattr(self, name)}
        return {**compared, NOTES: notes}


def without_notes(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fingerprint.items() if key != NOTES}
