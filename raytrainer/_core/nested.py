"""The one walk over nested values, such as batches and metric arguments.

torch's pytree treats dataclasses and subclasses of dict as leaves, and batches often are those.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns a copy of `value` with `function` applied to each leaf. Containers keep their types."""
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_leaves(function, item)
        return result
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_leaves(function, item) for item in value)
    if isinstance(value, list | tuple):
        return type(value)([map_leaves(function, item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, map_leaves(function, getattr(value, field.name)))
        return twin
    return function(value)


def leaves(value: Any) -> list[Any]:
    """Returns all that `map_leaves` would visit, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found
