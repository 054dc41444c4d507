"""Decides how each column of some CSV files is read. What can be read in two ways is refused."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data import value_types
from raytrainer._data.formats.cells import NO_NUMBERS, Example, Reading, Tally, is_numeric, is_text, total
from raytrainer._data.formats.layout import Layout
from raytrainer._data.formats.text import fault, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

log = logging.getLogger(__name__)


class Cells(NamedTuple):
    """One column of one file."""

    name: str
    entry: Entry
    layout: Layout
    tally: Tally

    def refusal(self, example: Example, cause: str) -> DataError:
        return fault(self.entry, example.line, f"{self.name!r} has {shown(example.value)}{cause}")

    def header_hint(self, example: Example) -> str:
        is_first_row = example.line == self.layout.header + 1
        return " If this line is the header, state rt.Files(header=...)." if is_first_row else ""


def decide(
    columns: Mapping[str, Sequence[Cells]], options: Options, training_schema: TrainingSchema
) -> tuple[dict[tuple[Entry, str], Reading], TrainingSchema]:
    """A reading for each column of each file, and the precedent that they set."""
    texts = [
        *training_schema.texts,
        *(name for name, kind in training_schema.types.items() if kind == value_types.TEXT),
    ]
    stated = (
        dict.fromkeys(texts, pa.string())
        | dict.fromkeys(training_schema.floats, pa.float64())
        | dict(options.types)
    )
    # Where training had numbers, a few other cells among numbers are mistakes, and don't make the column text.
    numbers = [name for name, kind in training_schema.types.items() if value_types.is_number(kind)]
    expected = {name: pa.float64() for name in numbers if _are_mostly_numbers(columns.get(name, ()))} | stated
    expected = dict.fromkeys(_columns_with_a_stray_row(columns, expected), pa.float64()) | expected
    numeric = {name: parts for name, parts in columns.items() if _holds_numbers(parts, expected.get(name))}
    every = [cells for parts in numeric.values() for cells in parts]
    marks = _decimal_marks(every, options.decimal, training_schema.decimal_commas)
    # "NA" may be Namibia. It is a gap in text only if the data writes its missing numbers so.
    counted = [cells.tally for parts in numeric.values() for cells in parts if cells.tally.numbers]
    gaps = {*training_schema.gaps, *(gap for tally in counted for gap in tally.gaps)}
    readings, kinds = {}, {}
    for name, parts in columns.items():
        kinds[name] = stated.get(name) or (
            _number_type(parts, marks) if name in numeric else _other_type(parts)
        )
        for cells in parts:
            missing = cells.tally.gaps
            if options.missing is None and is_text(kinds[name]):
                missing = set() if name in options.types or name in training_schema.stated else missing & gaps
            readings[cells.entry, name] = Reading(
                kinds[name], tuple(missing), marks.get((cells.entry, name), ".")
            )
    texts = [name for name in kinds if kinds[name] == pa.string()]
    floats = [
        name for name in kinds if kinds[name] == pa.float64() and any(c.tally.counts for c in columns[name])
    ]
    commas = sorted({cells.layout.delimiter for cells in every if marks[cells.entry, cells.name] == ","})
    return readings, TrainingSchema(
        texts=texts, floats=floats, gaps=sorted(gaps - {""}), decimal_commas=commas
    )


def _columns_with_a_stray_row(columns: Mapping[str, Sequence[Cells]], stated: Collection[str]) -> list[str]:
    """Columns of numbers whose only text is on a line that they share, as a row of units is. Those are no codes."""
    by_line = defaultdict[tuple[Entry, int], list[str]](list)
    for name, parts in columns.items():
        if name in stated or any(cells.tally.counts.get("text", 0) > 1 for cells in parts):
            continue
        for cells in parts:
            if cells.tally.counts.get("text") == 1 < cells.tally.numbers:
                by_line[cells.entry, cells.tally.examples["text"].line].append(name)
    return [name for names in by_line.values() if len(names) > 1 for name in names]


def _are_mostly_numbers(parts: Sequence[Cells]) -> bool:
    tallies = [cells.tally for cells in parts]
    numbers = sum(tally.numbers for tally in tallies) + total(tallies, "amount")
    return numbers >= max(total(tallies, "flag", "text"), min(1, total(tallies, "gap")))


def _holds_numbers(parts: Sequence[Cells], stated: pa.DataType | None) -> bool:
    """A column of mostly numbers never turns to text in silence."""
    if not (is_numeric(stated) if stated else _are_mostly_numbers(parts)):
        return False
    if not stated and (coded := [cells for cells in parts if "text" in cells.tally.counts]):
        _warn_of_text(coded[0])
        return False
    for cells in parts:
        if odd := [cells.tally.examples[look] for look in NO_NUMBERS if look in cells.tally.counts]:
            raise cells.refusal(
                min(odd),
                ", which is no plain number, in a column of numbers. Mend it, list it in rt.Files(missing=[...]) if it "
                f"stands for a gap, or read the column as text with rt.Files(types={{{cells.name!r}: 'string'}})."
                + cells.header_hint(min(odd)),
            )
    return True


def _warn_of_text(cells: Cells) -> None:
    example = cells.tally.examples["text"]
    cause = (
        ", so the column is read as text, though most of it is numbers. If it should be numbers, mend the cell or "
        f"list it in rt.Files(missing=[...]). If not, rt.Files(types={{{cells.name!r}: 'string'}}) says so."
    )
    log.warning("%s", cells.refusal(example, cause + cells.header_hint(example)))


def _decimal_marks(
    numeric: Sequence[Cells], stated: str | None, commas_in_training: Sequence[str]
) -> dict[tuple[Entry, str], str]:
    """A file has one mark: by its own numbers, else by those of the files that have its delimiter."""
    proved: dict[Entry, str] = {}
    by_delimiter: dict[str, set[str]] = {}
    for cells in numeric:
        for mark, example in sorted(cells.tally.marks().items(), key=lambda proof: proof[1]):
            if mark != (own := proved.setdefault(cells.entry, stated or mark)):
                cause = f", but the file's decimal mark is {own!r}. Mend it, or state rt.Files(decimal=..., types=...)."
                raise cells.refusal(example, cause)
            by_delimiter.setdefault(cells.layout.delimiter, set()).add(mark)
    for delimiter in commas_in_training:
        by_delimiter.setdefault(delimiter, {","})
    marks, guesses = {}, []
    for cells in numeric:
        others, examples = by_delimiter.get(cells.layout.delimiter, set()), cells.tally.examples
        known = stated or proved.get(cells.entry) or (min(others) if len(others) == 1 else None)
        doubts = [examples[look] for look in ("either ,", "either .") if look in examples]
        if not known and doubts:
            cause = ", which may have a decimal mark or group thousands. State rt.Files(decimal='.') or (decimal=',')."
            doubt, delimiter = cells.refusal(doubts[0], cause), cells.layout.delimiter
            # Who writes three decimals writes them for whole numbers too.
            if (
                "either ," in examples
                or others
                or delimiter == ";"
                or (delimiter != "," and "whole" in examples)
            ):
                raise doubt
            guesses += [doubt] * (delimiter != ",")
        marks[cells.entry, cells.name] = known or "."
    if guesses:
        log.warning("Taking the point for a decimal mark. %s", guesses[0])
    return marks


def _number_type(parts: Sequence[Cells], marks: Mapping[tuple[Entry, str], str]) -> pa.DataType:
    whole = all(cells.tally.is_whole(marks[cells.entry, cells.name]) for cells in parts)
    limit, holder = ("64 bits", "an integer") if whole else ("53 bits", "a column with gaps or fractions")
    for cells in parts:
        if huge := cells.tally.examples.get(limit):
            remedy = f"State rt.Files(types={{{cells.name!r}: 'string'}}), or 'float64' to round it."
            raise cells.refusal(huge, f", which is past {limit}, too much for {holder}. {remedy}")
    return pa.int64() if whole else pa.float64()


def _other_type(parts: Sequence[Cells]) -> pa.DataType:
    return pa.bool_() if all(set(cells.tally.counts) <= {"flag"} for cells in parts) else pa.string()
