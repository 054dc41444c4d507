"""CSV and TSV files."""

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
from raytrainer._data.formats.cells import MISSING, Reading, Tally
from raytrainer._data.formats.layout import Layout, Record, find_layout
from raytrainer._data.formats.readings import Cells, decide
from raytrainer._data.formats.text import Text, TextFile, fault, shown
from raytrainer._data.listing import Entry
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class CsvFile(TextFile):
    TITLE = "CSV"

    layout: Layout
    tallies: Mapping[str, Tally]
    last: Record | None
    swallowing: int
    """The first line whose quotes may have swallowed rows, or 0."""
    decided: TrainingSchema = field(default_factory=TrainingSchema)
    readings: Mapping[str, Reading] = field(default_factory=dict)

    @classmethod
    def survey(cls, entry: Entry, options: Options) -> Self:
        text = Text.survey(entry, options.encoding)
        tabbed = options.format == "tsv" or entry.extension in ("tsv", "tab")
        layout = find_layout(text, options, "\t" if tabbed else ",")
        names, rows, size, last, swallowing = _column_names(layout), 0, 0, None, 0
        tallies = {name: Tally() for name in names if not options.columns or name in options.columns}
        for batch in layout.rows(text):
            lines = np.array([line for line, _ in batch])
            for name, cells in _columns(batch, names, list(tallies)).items():
                tallies[name].add(cells, lines, MISSING if options.missing is None else options.missing)
                size += cells.nbytes
            rows, last = rows + len(batch), batch[-1]
            swallowing = swallowing or next((line for line, cells in batch if layout.may_swallow(cells)), 0)
        # A delimiter at each line's end makes a column with neither name nor values.
        named = set(layout.names)
        tallies = {name: tally for name, tally in tallies.items() if tally.counts or name in named}
        return cls(entry, pa.schema([]), (rows,), size, None, text, layout, tallies, last, swallowing)

    @classmethod
    def settle(
        cls, files: Sequence[Self], options: Options, training_schema: TrainingSchema
    ) -> Sequence[Self]:
        _warn_of_guesses(files)
        columns = defaultdict[str, list[Cells]](list)
        for file in files:
            for name, tally in file.tallies.items():
                columns[name].append(Cells(name, file.entry, file.layout, tally))
        readings, training_schema = decide(columns, options, training_schema)
        settled = []
        for file in files:
            own = {name: readings[file.entry, name] for name in file.tallies}
            schema = pa.schema({name: reading.kind for name, reading in own.items()})
            settled.append(replace(file, schema=schema, readings=own, decided=training_schema))
        return settled

    @property
    def training_schema(self) -> TrainingSchema:
        return self.decided

    @property
    def unread(self) -> Sequence[str]:
        return [name for name in self.layout.names if name and name not in self.tallies]

    @property
    def empty_columns(self) -> Sequence[str]:
        return [name for name, tally in self.tallies.items() if not tally.counts]

    def tables(self, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = _column_names(self.layout)
        for batch in skipping(skip, self.layout.rows(self.text)):
            cells = _columns(batch, names, columns)
            yield pa.table({name: self._convert(name, cells[name], batch) for name in columns})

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


def _warn_of_guesses(files: Sequence[CsvFile]) -> None:
    for file in [file for file in files if file.swallowing][:1]:
        log.warning(
            "At line %d of %s a quoted cell goes on over lines that look like rows. If its quotes are plain text, "
            "state rt.Files(quote=''). If not, rt.Files(quote='\"') says so.",
            *(file.swallowing, file.entry),
        )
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
