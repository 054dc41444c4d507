"""How the training data was read, so that other splits are read alike.

By itself a small split may lack a class, a gap or a fraction, and would get other labels or types.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Precedent:
    classes: Sequence[str] = ()
    texts: Sequence[str] = ()
    """The columns of a text format that hold text."""
    floats: Sequence[str] = ()
    gaps: Sequence[str] = ()
    """What stood for a missing number."""

    @classmethod
    def of(cls, fingerprint: Mapping[str, Any]) -> Self:
        return cls(**{each.name: fingerprint.get(each.name, ()) for each in fields(cls)})

    def facts(self) -> dict[str, Any]:
        """Its part of a fingerprint."""
        return {name: list(value) for name, value in asdict(self).items() if value}
