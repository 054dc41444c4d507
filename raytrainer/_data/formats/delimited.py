"""CSV and TSV files. What can be read in two ways is refused, with the option that settles it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa

from raytrainer._data.formats.base import skipping
from raytrainer._data.formats.cells import MISSING, Example, Reading, Tally, is_numeric, total
from raytrainer._data.formats.layout import Layout, Record, find_layout
from raytrainer._data.formats.text import Text, TextFile, fault, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._errors import DataError

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class CsvFile(TextFile):
    TITLE = "CSV"

    layout: Layout
    tallies: Mapping[str, Tally]
    last: Record | None
    readings: Mapping[str, Reading] = field(default_factory=dict)

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text = Text.survey(entry, options.encoding)
        tabbed = options.format == "tsv" or entry.extension in ("tsv", "tab")
        layout = find_layout(text, options, "\t" if tabbed else ",")
        names, rows, size, last = _column_names(layout), 0, 0, None
        tallies = {name: Tally() for name in names if not options.columns or name in options.columns}
        for batch in layout.rows(text):
            lines = np.array([line for line, _ in batch])
            for name, cells in _columns(batch, names, list(tallies)).items():
                tallies[name].add(cells, lines, MISSING if options.missing is None else options.missing)
                size += cells.nbytes
            rows, last = rows + len(batch), batch[-1]
        # A delimiter at each line's end makes a column with neither name nor values.
        tallies = {name: tally for name, tally in tallies.items() if tally.counts or name in layout.names}
        return cls(entry, pa.schema([]), (rows,), size, None, text, layout, tallies, last)

    @classmethod
    def settle(cls, files: Sequence[Self], options: Options) -> Sequence[Self]:
        _warn_of_titles_and_totals(files)
        holders = defaultdict[str, list[CsvFile]](list)
        for file in files:
            for name in file.tallies:
                holders[name].append(file)
        numeric = {name for name in holders if _holds_numbers(name, holders[name], options)}
        marks = {file.entry: _decimal_marks(file, numeric, options) for file in files}
        # "NA" may be Namibia. It is a gap in text only if the data writes its missing numbers so.
        counted = [file.tallies[name] for name in numeric for file in holders[name]]
        gaps = {gap for tally in counted if tally.numbers for gap in tally.gaps}
        kinds = {
            name: options.types.get(name)
            or (
                _number_type(name, holders[name], marks)
                if name in numeric
                else _other_type(name, holders[name])
            )
            for name in holders
        }
        return [file._read_as(kinds, marks[file.entry], gaps, options) for file in files]

    @property
    def unread(self) -> Sequence[str]:
        return [name for name in self.layout.names if name and name not in self.tallies]

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = _column_names(self.layout)
        for batch in skipping(skip, self.layout.rows(self.text)):
            cells = _columns(batch, names, columns)
            yield pa.table({name: self._convert(name, cells[name], batch) for name in columns})

    def _read_as(
        self, kinds: Mapping[str, pa.DataType], marks: Mapping[str, str], gaps: set[str], options: Options
    ) -> Self:
        readings = {}
        for name, tally in self.tallies.items():
            in_doubt = options.missing is None and pa.types.is_string(kinds[name])
            missing = tally.gaps & gaps if in_doubt else tally.gaps
            readings[name] = Reading(kinds[name], tuple(missing), marks.get(name, "."))
        return replace(self, schema=pa.schema({name: kinds[name] for name in readings}), readings=readings)

    def _convert(self, name: str, cells: pa.Array, batch: list[Record]) -> pa.Array:
        reading = self.readings[name]
        try:
            return reading.convert(cells)
        except pa.ArrowException:
            if len(cells) == 1:
                cause = f"{name!r} has {shown(cells[0].as_py())}, which is no {reading.kind}"
                raise fault(
                    self.entry, batch[0][0], f"{cause}. Mend it, or change rt.Files(types=...)."
                ) from None
        half = len(cells) // 2  # to find the line
        return pa.concat_arrays(
            [self._convert(name, cells[at], batch[at]) for at in (slice(half), slice(half, None))]
        )


def _warn_of_titles_and_totals(files: Sequence[CsvFile]) -> None:
    for file in [file for file in files if file.layout.title][:1]:
        log.warning(
            "Taking line %d of %s for the header, and passing over %s above it. rt.Files(header=...) states it.",
            *(file.layout.header, file.entry, shown(file.layout.title)),
        )
    ends = [(file, *file.last) for file in files if file.last]
    for file, line, _ in [end for end in ends if any(map(_TOTAL.fullmatch, end[2][:2]))][:1]:
        log.warning(
            "Line %d of %s looks like a total. It is read as a row: remove it if it is none.",
            line,
            file.entry,
        )


def _column_names(layout: Layout) -> list[str]:
    return [name or f"column_{number}" for number, name in enumerate(layout.names, start=1)]


def _columns(batch: list[Record], names: list[str], wanted: Sequence[str]) -> dict[str, pa.Array]:
    cells = pa.array(list(chain.from_iterable(cells for _, cells in batch)), pa.string())
    starts, places = np.arange(len(batch)) * len(names), {name: at for at, name in enumerate(names)}
    return {name: cells.take(starts + places[name]) for name in wanted}


def _refusal(name: str, file: CsvFile, example: Example, cause: str) -> DataError:
    return fault(file.entry, example.line, f"{name!r} has {shown(example.value)}{cause}")


def _holds_numbers(name: str, files: list[CsvFile], options: Options) -> bool:
    """A column of mostly numbers never turns to text unasked."""
    tallies = [file.tallies[name] for file in files]
    stated, numbers = options.types.get(name), sum(tally.numbers for tally in tallies)
    if stated is not None and not is_numeric(stated):
        return False
    others = total(tallies, "flag", "text")
    if stated is None and numbers + total(tallies, "amount") < others:
        return False
    for file, tally in zip(files, tallies, strict=True):
        if odd := [tally.examples[look] for look in ("flag", "amount", "text") if look in tally.counts]:
            raise _refusal(
                name,
                file,
                min(odd),
                ", which is no plain number, in a column of numbers. Mend it, list it in rt.Files(missing=[...]) if it "
                f"stands for a gap, or read the column as text with rt.Files(types={{{name!r}: 'string'}}).",
            )
    return True


def _decimal_marks(file: CsvFile, numeric: set[str], options: Options) -> dict[str, str]:
    """By a column's own cells, else by the file's other numbers."""
    proofs = {name: tally.marks() for name, tally in file.tallies.items() if name in numeric}
    elsewhere = {mark for proved in proofs.values() for mark in proved}
    marks = {}
    for name, proved in proofs.items():
        examples = file.tallies[name].examples
        mark: str | None = options.decimal or next(iter(sorted(proved, key=proved.__getitem__)), None)
        if wrong := [example for other, example in proved.items() if other != mark]:
            cause = f", but its decimal mark is {mark!r}. Mend it, or state rt.Files(decimal=..., types=...)."
            raise _refusal(name, file, wrong[0], cause)
        if mark is None and len(elsewhere) == 1:
            (mark,) = elsewhere
        doubts = [examples[look] for look in ("either ,", "either .") if look in examples]
        if mark is None and doubts and ("either ," in examples or file.layout.delimiter == ";"):
            cause = ", which may have a decimal mark or group thousands. State rt.Files(decimal='.') or (decimal=',')."
            raise _refusal(name, file, doubts[0], cause)
        marks[name] = mark or "."
    return marks


def _number_type(name: str, files: list[CsvFile], marks: Mapping[Entry, Mapping[str, str]]) -> pa.DataType:
    for file in files:
        if huge := file.tallies[name].examples.get("huge"):
            cause = f", which is past 64 bits. State rt.Files(types={{{name!r}: 'string'}}), or 'float64'."
            raise _refusal(name, file, huge, cause)
    return (
        pa.int64()
        if all(file.tallies[name].is_whole(marks[file.entry][name]) for file in files)
        else pa.float64()
    )


def _other_type(name: str, files: list[CsvFile]) -> pa.DataType:
    return pa.bool_() if all(set(file.tallies[name].counts) <= {"flag"} for file in files) else pa.string()
