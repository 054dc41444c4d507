"""The one walk over nested values, such as batches and metric arguments.

torch's pytree treats dataclasses and subclasses of dict as leaves, and batches often are those.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any, *, plain: bool = False) -> Any:
    """Returns a copy of `value` with `function` applied to each leaf.

    Containers keep their types. With `plain`, mappings and sequences become built-in ones instead.
    """

    def walk(item: Any) -> Any:
        return map_leaves(function, item, plain=plain)

    if isinstance(value, MutableMapping) and not plain:
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = walk(item)
        return result
    if isinstance(value, Mapping):
        return {key: walk(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        built_in = list if isinstance(value, list) else tuple
        make: Any = built_in if plain else getattr(value, "_make", type(value))
        return make([walk(item) for item in value])
    if isinstance(value, deque):
        return deque(map(walk, value), value.maxlen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, walk(getattr(value, field.name)))
        return twin
    return function(value)


def leaves(value: Any) -> list[Any]:
    """Returns all that `map_leaves` would visit, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value, plain=True)
    return found
