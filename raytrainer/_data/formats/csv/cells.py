"""Classifies the cells of a CSV column, and converts them once the column's type is known."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DEFAULT_MISSING = (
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


# A cell belongs to the first category whose pattern matches, and otherwise to "text". The "ambiguous" categories have
# two readings: "1.234" may be a fraction or a grouped thousand. A "placeholder" is a word that looks like a missing
# value but isn't listed as one.
_CATEGORIES = {
    "integer": rf"{_SIGN}\d+",
    "ambiguous .": rf"{_SIGN}{_LEAD}\.\d{{3}}",
    "fraction .": _fraction(".", ","),
    "ambiguous ,": rf"{_SIGN}{_LEAD},\d{{3}}",
    "fraction ,": _fraction(",", "."),
    "grouped ,": rf"{_SIGN}{_LEAD}(,\d{{3}})+",
    "grouped .": rf"{_SIGN}{_LEAD}(\.\d{{3}})+",
    "spaced": rf"{_SIGN}{_LEAD}([{_SPACES}]\d{{3}})+",
    "float": rf"{_SIGN}(\d+[eE][+-]?\d+|(?i:inf|infinity))",
    "placeholder": r"(?i:na|n\.a\.|n/a|nil|none|null|nan|missing|unknown|tbd|--+|#[A-Z/0]+[!?])",
    "boolean": "(?i:true|false)",
    "amount": rf"{_SIGN}{_CURRENCY} ?{_SIGN}{_DIGITS}|{_SIGN}{_DIGITS}([%-]|{_CURRENCY})|\({_CURRENCY}?{_DIGITS}\)",
}
NON_NUMERIC_CATEGORIES = ("placeholder", "boolean", "amount", "text")
_MAY_BE_A_NUMBER = re.compile(r"[\W\deinfty]*", re.IGNORECASE)
_IMPLIED_MARKS = {"fraction .": ".", "grouped ,": ".", "fraction ,": ",", "grouped .": ","}


class Example(NamedTuple):
    """A cell and its line number, for use in a message."""

    line: int
    value: str


@dataclass
class CellStats:
    """Counts how many cells of one column in one file fall into each category."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)
    """The first cell of each category. The keys "53 bits" and "64 bits" hold the first integers past those sizes."""
    missing_markers: set[str] = field(default_factory=set)
    """The spellings of a missing value that occurred."""

    def add(self, cells: pa.Array, lines: np.ndarray, missing: Collection[str]) -> None:
        cells = pc.utf8_trim_whitespace(cells)
        absent = pc.is_in(cells, pa.array(["", *missing]))
        self.missing_markers |= set(pc.unique(cells.filter(absent)).to_pylist())
        cells, lines = _without(absent, cells, lines)
        for category, pattern in _CATEGORIES.items():
            if not len(cells):
                return
            fitting = pc.match_substring_regex(cells, f"^({pattern})$")
            if count := fitting.true_count:
                self._record(category, count, cells, lines, pc.index(fitting, True).as_py())
                if category == "integer":
                    self._record_huge(*_without(pc.invert(fitting), cells, lines))
                cells, lines = _without(fitting, cells, lines)
        if len(cells):
            self._record("text", len(cells), cells, lines, 0)

    @property
    def numbers(self) -> int:
        return sum(count for category, count in self.counts.items() if category not in NON_NUMERIC_CATEGORIES)

    def decimal_marks(self) -> dict[str, Example]:
        """Returns the decimal marks that unambiguous cells show, each with an example."""
        return {
            mark: self.examples[category]
            for category, mark in _IMPLIED_MARKS.items()
            if category in self.counts
        }

    def has_only_integers(self, mark: str) -> bool:
        """Returns whether every cell is an integer, given the decimal mark."""
        return not self.missing_markers and not {"float", f"ambiguous {mark}", f"fraction {mark}"} & set(
            self.counts
        )

    def _record(self, category: str, count: int, cells: pa.Array, lines: np.ndarray, first: int) -> None:
        self.counts[category] = self.counts.get(category, 0) + count
        self.examples.setdefault(category, Example(int(lines[first]), cells[first].as_py()))

    def _record_huge(self, cells: pa.Array, lines: np.ndarray) -> None:
        long, lines = _without(pc.less(pc.utf8_length(cells), 16), cells, lines)
        for line, value in zip(lines, long.to_pylist(), strict=True):
            size = abs(int(value[:40].replace("\u2212", "-")))
            for bits in [53] * (size > 2**53) + [64] * (size >= 2**63):
                self.examples.setdefault(f"{bits} bits", Example(int(line), value))


def _without(dropped: pa.Array, cells: pa.Array, lines: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    kept = ~dropped.to_numpy(zero_copy_only=False)
    return cells.filter(kept), lines[kept]


def is_number(cell: str) -> bool:
    # Rule out most names cheaply, since classifying is slow and a header may have thousands.
    if not _MAY_BE_A_NUMBER.fullmatch(cell):
        return False
    stats = CellStats()
    stats.add(pa.array([cell]), np.zeros(1), ())
    return bool(stats.numbers)


def count_cells(column_stats: Iterable[CellStats], *categories: str) -> int:
    """Returns how many cells fall into any of the categories."""
    return sum(stats.counts.get(category, 0) for stats in column_stats for category in categories)


class Converter(NamedTuple):
    """Converts the text cells of one column in one file to the column's type."""

    kind: pa.DataType
    missing: tuple[str, ...]
    mark: str = "."
    """The decimal mark. The other of "." and "," groups thousands."""

    def convert(self, cells: pa.Array) -> pa.Array:
        trimmed = pc.utf8_trim_whitespace(cells)
        absent = pc.is_in(trimmed, pa.array(["", *self.missing]))
        cells = pc.if_else(absent, None, cells if is_text(self.kind) else trimmed)
        if is_numeric(self.kind):
            if _any(cells, f"[+{_SPACES}]"):
                cells = pc.replace_substring_regex(cells, rf"^\+|[{_SPACES}]", "")
            cells = pc.replace_substring(cells, "\u2212", "-")
            cells = pc.replace_substring(cells, "." if self.mark == "," else ",", "")
            if self.mark == ",":
                cells = pc.replace_substring(cells, ",", ".")
        # pandas writes integers as "1.0" in a column that has missing values.
        if pa.types.is_integer(self.kind) and _any(cells, r"\."):
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
        return cells.cast(self.kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)
