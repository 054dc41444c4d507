"""Infers the Arrow type of a JSON key from its values, and finds the keys that fit no type."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raytrainer._data.formats.limits import MAX_COLUMNS, MAX_DEPTH

_NONE = type(None)
_SCALAR_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_KIND_NAMES = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_EXACT_IN_A_FLOAT, _INT64 = 2**53, range(-(2**63), 2**63)


class TooDeepError(Exception):
    """A value is nested past `MAX_DEPTH`."""


class TooWideError(Exception):
    """The objects under one key have more than `MAX_COLUMNS` different keys."""


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        )
        if not (level := [item for items in inner for item in items]):
            return
    if any(type(each) in (dict, list) for each in level):
        raise TooDeepError


@dataclass(slots=True)
class ValueStats:
    """Statistics on the values under one JSON key. It is a tree, with children for nested keys and list items."""

    count: int = 0
    objects: int = 0
    lines: dict[type, int] = field(default_factory=dict)
    """The first line on which each Python type occurred, except for null."""
    keys: dict[str, "ValueStats"] = field(default_factory=dict)
    items: "ValueStats | None" = None
    inexact: tuple[int, int] | None = None
    """The line and value of the first integer that a float can't hold exactly."""

    def add(self, value: Any, line: int, depth: int = 0) -> None:
        kind = type(value)
        self.count += 1
        if kind not in self.lines and value is not None:
            self.lines[kind] = line
        if kind is int:
            if abs(value) > _EXACT_IN_A_FLOAT:
                self._add_huge(value, line)
        elif kind is dict or kind is list:
            if depth == MAX_DEPTH:
                raise TooDeepError
            (self._add_object if kind is dict else self._add_list)(value, line, depth + 1)

    def merge(self, other: "ValueStats") -> None:
        self.count, self.objects = self.count + other.count, self.objects + other.objects
        self.inexact = self.inexact or other.inexact
        for kind, line in other.lines.items():
            self.lines.setdefault(kind, line)
        for key, values in other.keys.items():
            self.keys.setdefault(key, ValueStats()).merge(values)
        if other.items:
            self.items = self.items or ValueStats()
            self.items.merge(other.items)

    def nodes(self) -> list["ValueStats"]:
        """Returns this node and all its descendants."""
        nodes = [self]
        for node in nodes:
            nodes += [*node.keys.values(), *filter(None, [node.items])]
        return nodes

    def conflict(self) -> tuple[int, str] | None:
        """Returns the line where a node first has a second kind of value, and a description of the two."""
        for node in self.nodes():
            kinds = list(dict.fromkeys(_KIND_NAMES[kind] for kind in node.lines))
            if len(kinds) > 1:
                line = next(line for kind, line in node.lines.items() if _KIND_NAMES[kind] == kinds[1])
                return line, f"{kinds[1]} where it had {kinds[0]}"
        return None

    def rounded(self) -> tuple[int, int] | None:
        """Returns the line and value of an integer that would be rounded because its column has floats."""
        return next((node.inexact for node in self.nodes() if node.inexact and float in node.lines), None)

    def padding_nulls(self, slots: int) -> int:
        """Counts the nulls that a column of `slots` values needs for the keys that its objects lack."""
        inner = sum(values.padding_nulls(slots) for values in self.keys.values())
        return slots - self.count + inner + (self.items.padding_nulls(self.items.count) if self.items else 0)

    def has_uneven_keys(self) -> bool:
        return any(values.count < node.objects for node in self.nodes() for values in node.keys.values())

    def arrow_type(self) -> pa.DataType:
        """Returns the Arrow type that holds these values, which must have no conflict."""
        if dict in self.lines:
            return pa.struct({key: values.arrow_type() for key, values in self.keys.items()})
        if self.items:
            return pa.list_(self.items.arrow_type())
        return pa.float64() if float in self.lines else next(map(_SCALAR_TYPES.get, self.lines), pa.null())

    def _add_object(self, value: dict[str, Any], line: int, depth: int) -> None:
        self.objects += 1
        for key, item in value.items():
            if (values := self.keys.get(key)) is None:
                if len(self.keys) == MAX_COLUMNS:
                    raise TooWideError
                values = self.keys[key] = ValueStats()
            values.add(item, line, depth)

    def _add_list(self, value: list[Any], line: int, depth: int) -> None:
        items = self.items = self.items or ValueStats()
        kinds = set(map(type, value))
        # Long lists of tokens or floats are common. If all items have one type, one of them is enough.
        if kinds in ({float}, {str}, {bool}, {_NONE}) or (kinds == {int} and _are_small(value)):
            items.count += len(value) - 1
            value = value[:1]
        for item in value:
            items.add(item, line, depth)

    def _add_huge(self, value: int, line: int) -> None:
        if value not in _INT64:
            self.lines.setdefault(float, line)
        if not self.inexact and (value.bit_length() > 1023 or float(value) != value):
            self.inexact = line, value


def _are_small(numbers: list[int]) -> bool:
    return min(numbers) >= -_EXACT_IN_A_FLOAT and max(numbers) <= _EXACT_IN_A_FLOAT
