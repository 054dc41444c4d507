"""Learns the Arrow type of a JSON key from its values, and finds the keys that have none."""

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
    """The objects at one place have more than `MAX_COLUMNS` different keys."""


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
class Values:
    """What has been seen at one place in the rows: under one key, or in the lists under it."""

    count: int = 0
    objects: int = 0
    lines: dict[type, int] = field(default_factory=dict)
    """The first line of each kind of value but null."""
    keys: dict[str, "Values"] = field(default_factory=dict)
    items: "Values | None" = None
    inexact: tuple[int, int] | None = None
    """The line and value of the first whole number that no float holds."""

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

    def merge(self, other: "Values") -> None:
        self.count, self.objects = self.count + other.count, self.objects + other.objects
        self.inexact = self.inexact or other.inexact
        for kind, line in other.lines.items():
            self.lines.setdefault(kind, line)
        for key, values in other.keys.items():
            self.keys.setdefault(key, Values()).merge(values)
        if other.items:
            self.items = self.items or Values()
            self.items.merge(other.items)

    def places(self) -> list["Values"]:
        """This place and all below it."""
        places = [self]
        for place in places:
            places += [*place.keys.values(), *filter(None, [place.items])]
        return places

    def clash(self) -> tuple[int, str] | None:
        """The line on which some place first has a second kind of value, and the two kinds."""
        for place in self.places():
            kinds = list(dict.fromkeys(_KIND_NAMES[kind] for kind in place.lines))
            if len(kinds) > 1:
                line = next(line for kind, line in place.lines.items() if _KIND_NAMES[kind] == kinds[1])
                return line, f"{kinds[1]} where it had {kinds[0]}"
        return None

    def rounded(self) -> tuple[int, int] | None:
        """The line and value of a whole number that its column of floats would round."""
        return next(
            (place.inexact for place in self.places() if place.inexact and float in place.lines), None
        )

    def gaps(self, slots: int) -> int:
        """How many nulls a column of this many values needs for the keys that its objects lack."""
        inner = sum(values.gaps(slots) for values in self.keys.values())
        return slots - self.count + inner + (self.items.gaps(self.items.count) if self.items else 0)

    def has_uneven_keys(self) -> bool:
        return any(values.count < place.objects for place in self.places() for values in place.keys.values())

    def arrow_type(self) -> pa.DataType:
        """Only for values without a clash."""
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
                values = self.keys[key] = Values()
            values.add(item, line, depth)

    def _add_list(self, value: list[Any], line: int, depth: int) -> None:
        items = self.items = self.items or Values()
        kinds = set(map(type, value))
        # Long lists of tokens or floats are common, and one of their items tells all.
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
