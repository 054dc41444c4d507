"""What the cells of a CSV column mean. A column's type follows from all its cells, in all the files."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = (
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "NaN",
    "nan",
    "-nan",
    "NULL",
    "null",
    "None",
    "<NA>",
    "\\N",
    "?",
    "-",
    ".",
)
_SIGN, _EXPONENT, _SPACES = "[+\u2212-]?", r"([eE][+-]?\d+)?", " '\u00a0\u2019\u202f"
_LEAD, _DIGITS, _CURRENCY = r"[1-9]\d{0,2}", rf"\d[\d.,{_SPACES}]*", r"\p{Sc}"


def _fraction(mark: str, grouping: str) -> str:
    return rf"{_SIGN}((\d+|{_LEAD}([{grouping}{_SPACES}]\d{{3}})+)[{mark}]\d*|[{mark}]\d+){_EXPONENT}"


# A cell has the first look that fits it. The common ones come early.
_LOOKS = {
    "whole": rf"{_SIGN}\d+",
    "either .": rf"{_SIGN}{_LEAD}\.\d{{3}}",
    "fraction .": _fraction(".", ","),
    "either ,": rf"{_SIGN}{_LEAD},\d{{3}}",
    "fraction ,": _fraction(",", "."),
    "grouped ,": rf"{_SIGN}{_LEAD}(,\d{{3}})+",
    "grouped .": rf"{_SIGN}{_LEAD}(\.\d{{3}})+",
    "spaced": rf"{_SIGN}{_LEAD}([{_SPACES}]\d{{3}})+",
    "float": rf"{_SIGN}(\d+[eE][+-]?\d+|(?i:inf|infinity))",
    "gap": r"(?i:na|n\.a\.|n/a|nil|none|null|nan|missing|unknown|tbd|--+|#[A-Z/0]+[!?])",
    "flag": "(?i:true|false)",
    "amount": rf"{_SIGN}{_CURRENCY} ?{_SIGN}{_DIGITS}|{_SIGN}{_DIGITS}([%-]|{_CURRENCY})|\({_CURRENCY}?{_DIGITS}\)",
}
NO_NUMBERS = ("gap", "flag", "amount", "text")
_MAY_BE_A_NUMBER = re.compile(r"[\W\deinfty]*", re.IGNORECASE)
_IMPLIED_MARKS = {"fraction .": ".", "grouped ,": ".", "fraction ,": ",", "grouped .": ","}


class Example(NamedTuple):
    line: int
    value: str


@dataclass
class Tally:
    """How the cells of one column of one file look."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)
    """The first cell of each look, and the first whole numbers past "53 bits" and "64 bits"."""
    gaps: set[str] = field(default_factory=set)
    """What stood for a missing value."""

    def add(self, cells: pa.Array, lines: np.ndarray, missing: Collection[str]) -> None:
        cells = pc.utf8_trim_whitespace(cells)
        absent = pc.is_in(cells, pa.array(["", *missing]))
        self.gaps |= set(pc.unique(cells.filter(absent)).to_pylist())
        cells, lines = _without(absent, cells, lines)
        for look, pattern in _LOOKS.items():
            if not len(cells):
                return
            fitting = pc.match_substring_regex(cells, f"^({pattern})$")
            if count := fitting.true_count:
                self._note(look, count, cells, lines, pc.index(fitting, True).as_py())
                if look == "whole":
                    self._note_huge(*_without(pc.invert(fitting), cells, lines))
                cells, lines = _without(fitting, cells, lines)
        if len(cells):
            self._note("text", len(cells), cells, lines, 0)

    @property
    def numbers(self) -> int:
        return sum(count for look, count in self.counts.items() if look not in NO_NUMBERS)

    def marks(self) -> dict[str, Example]:
        """The decimal marks that its cells prove."""
        return {mark: self.examples[look] for look, mark in _IMPLIED_MARKS.items() if look in self.counts}

    def is_whole(self, mark: str) -> bool:
        return not self.gaps and not {"float", f"either {mark}", f"fraction {mark}"} & set(self.counts)

    def _note(self, look: str, count: int, cells: pa.Array, lines: np.ndarray, first: int) -> None:
        self.counts[look] = self.counts.get(look, 0) + count
        self.examples.setdefault(look, Example(int(lines[first]), cells[first].as_py()))

    def _note_huge(self, cells: pa.Array, lines: np.ndarray) -> None:
        long, lines = _without(pc.less(pc.utf8_length(cells), 16), cells, lines)
        for line, value in zip(lines, long.to_pylist(), strict=True):
            size = abs(int(value[:40].replace("\u2212", "-")))
            for bits in [53] * (size > 2**53) + [64] * (size >= 2**63):
                self.examples.setdefault(f"{bits} bits", Example(int(line), value))


def _without(dropped: pa.Array, cells: pa.Array, lines: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    kept = ~dropped.to_numpy(zero_copy_only=False)
    return cells.filter(kept), lines[kept]


def is_number(cell: str) -> bool:
    if not _MAY_BE_A_NUMBER.fullmatch(cell):  # a tally is slow, and a header may have thousands of names
        return False
    tally = Tally()
    tally.add(pa.array([cell]), np.zeros(1), ())
    return bool(tally.numbers)


def total(tallies: Iterable[Tally], *looks: str) -> int:
    return sum(tally.counts.get(look, 0) for tally in tallies for look in looks)


class Reading(NamedTuple):
    """How to read one column of one file."""

    kind: pa.DataType
    missing: tuple[str, ...]
    mark: str = "."

    def convert(self, cells: pa.Array) -> pa.Array:
        trimmed = pc.utf8_trim_whitespace(cells)
        absent = pc.is_in(trimmed, pa.array(["", *self.missing]))
        cells = pc.if_else(absent, None, cells if is_text(self.kind) else trimmed)
        if is_numeric(self.kind):
            replacements: Mapping[str, str] = {",": "", ".": "", self.mark: ".", "\u2212": "-"}
            cells = (
                pc.replace_substring_regex(cells, rf"^\+|[{_SPACES}]", "")
                if _any(cells, f"[+{_SPACES}]")
                else cells
            )
            for old in sorted(replacements, key=self.mark.__eq__):  # the mark last, once no dot is left
                if old != replacements[old]:
                    cells = pc.replace_substring(cells, old, replacements[old])
        if pa.types.is_integer(self.kind) and _any(cells, r"\."):  # as pandas writes integers beside a gap
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
        return cells.cast(self.kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)
