"""Where a CSV's header is and what parts its cells, and its records by that layout.

Python's csv module parses. Arrow's is faster, but it tells no line numbers and accepts an unclosed quote.
"""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from raytrainer._core.errors import DataError
from raytrainer._data.formats.base import TABLE_BYTES
from raytrainer._data.formats.cells import is_number
from raytrainer._data.formats.limits import MAX_COLUMNS
from raytrainer._data.formats.text import MOST_ROW_CHARACTERS, Text, fault, shown, too_long
from raytrainer._data.options import Options

Record = tuple[int, list[str]]
"""Its first line's number, and its cells."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no text holds
_SAMPLE_RECORDS = 100
_NAME_THE_HEADER = (
    "Give the header's line with rt.Files(header=...), or for a file without one, rt.Files(names=...)."
)


class _TooManyCellsError(DataError):
    """A record has more cells than a file may have columns."""


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quote: str | None
    header: int = 0
    """The header's line. Rows come after it."""
    names: tuple[str, ...] = ()
    """Empty for an unnamed column."""
    padded: bool = False
    """Whether spaces around the delimiters are only for the eye."""
    title: str = ""
    """The first of the lines above a header that wasn't stated."""

    def rows(self, text: Text) -> Iterator[list[Record]]:
        """A table's worth at a time, each with as many cells as there are names."""
        width, names, batch, size = len(self.names), list(self.names), list[Record](), 0
        named = max((index + 1 for index, name in enumerate(names) if name), default=width)
        for line, cells in self.records(text, first_line=self.header or 1):
            content = "".join(cells)
            is_blank = not content.strip() and not (width == len(cells) == 1 and not content)  # "" is a gap
            if line == self.header or is_blank or (width > 1 and cells == names):
                continue
            if self.delimiter == "\t" and self.may_swallow(cells):  # tabs are never in text by chance
                raise fault(text.entry, line, _SWALLOWED)
            if len(cells) < named or (len(cells) > width and "".join(cells[width:]).strip()):
                raise fault(
                    text.entry,
                    line,
                    f"{shown(self.delimiter.join(cells))} has {len(cells)} cells, and there are {width} columns. "
                    "Mend the line, replace the file if it is cut short, or state rt.Files(delimiter=..., header=...).",
                )
            batch.append((line, cells if len(cells) == width else [*cells, *[""] * width][:width]))
            if (size := size + len(content) + 8 * width) >= TABLE_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def may_swallow(self, cells: list[str]) -> bool:
        """Whether the cells span lines that would each be a row if their quotes were plain text."""
        if self.quote is not None or len(cells) == 1 or "\n" not in (joined := self.delimiter.join(cells)):
            return False
        return all(line.count(self.delimiter) == len(cells) - 1 for line in joined.split("\n"))

    def records(self, text: Text, first_line: int = 1) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
        line, length, delimiters = first_line, 0, 0

        def measured(lines: Iterable[str]) -> Iterator[str]:
            nonlocal length, delimiters
            for each in lines:
                is_in_quotes, length = length > 0, length + len(each)
                if length > MOST_ROW_CHARACTERS:
                    raise too_long(text.entry, line)
                # The csv module would first make all the cells, however many they are.
                if length > MAX_COLUMNS and self.delimiter in each:
                    delimiters += self._count_delimiters(each, is_in_quotes)
                    if delimiters >= MAX_COLUMNS:
                        raise _too_many_cells(text, line)
                yield each

        reader = csv.reader(
            measured(islice(text.lines(), first_line - 1, None)),
            delimiter=self.delimiter,
            quotechar=self.quote or '"',
            quoting=csv.QUOTE_NONE if self.quote == "" else csv.QUOTE_MINIMAL,
            skipinitialspace=self.padded,
            strict=True,
        )
        try:
            for cells in reader:
                if len(cells) > MAX_COLUMNS:
                    raise _too_many_cells(text, line)
                yield line, [cell.strip() for cell in cells] if self.padded else cells
                line, length, delimiters = first_line + reader.line_num, 0, 0
        except csv.Error as error:
            raise fault(
                text.entry,
                line,
                f"a quote is not closed properly ({error}). Mend the line, replace the file if it is cut short, "
                "or if its quotes are plain text, state rt.Files(quote='').",
            ) from None

    def _count_delimiters(self, line: str, is_in_quotes: bool) -> int:
        """Those outside quotes, up to the limit."""
        if self.quote == "":
            return line.count(self.delimiter)
        quote, mark = re.escape(self.quote or '"'), re.escape(self.delimiter)
        cell = rf"(?: *{quote}[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+)?[^{mark}]*+({mark})?"
        cells = re.finditer(cell, (self.quote or '"') * is_in_quotes + line)
        return sum(match[1] is not None for match in islice(cells, MAX_COLUMNS))


def _too_many_cells(text: Text, line: int) -> DataError:
    cause = (
        f"the row has more cells than the limit of {MAX_COLUMNS:,} columns. Look for missing line breaks, state "
        "rt.Files(delimiter=...), or store the values as one column of lists in Parquet."
    )
    return _TooManyCellsError(*fault(text.entry, line, cause).args)


_SWALLOWED = (
    "a quoted cell goes on over what looks like further rows. State rt.Files(quote='') if quotes are plain text, "
    "or rt.Files(quote='\"') if they are not."
)


def find_layout(text: Text, options: Options, usual_delimiter: str) -> Layout:
    hint = re.fullmatch(r"sep=(.)\s*", next(text.lines(), ""), re.IGNORECASE)  # Excel's way to state it
    first_line = options.header or (2 if hint else 1)
    stated = options.delimiter or (hint and hint[1])
    samples = {
        delimiter: _sample(Layout(delimiter, options.quote), text, first_line)
        for delimiter in stated or _DELIMITERS
    }
    delimiter = stated or _choose_delimiter(text, samples, usual_delimiter)
    layout = Layout(delimiter, options.quote)
    sample = samples.get(delimiter) or _sample(layout, text, first_line)
    if options.names:
        return replace(layout, header=options.header or first_line - 1, names=tuple(options.names))
    if not sample:
        for _ in layout.records(text, first_line):  # they are blank, or this raises
            pass
        if options.header:
            raise fault(text.entry, options.header, f"nothing is there, or after it. {_NAME_THE_HEADER}")
        return layout
    at = 0 if options.header else _find_header(text, sample)
    line, cells = sample[at]
    layout = replace(
        layout,
        header=line,
        padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]),
        title=delimiter.join(filter(None, sample[0][1])) if at else "",
    )
    names = tuple(cell.strip() for cell in next(layout.records(text, line))[1])
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise fault(
            text.entry, line, f"two columns are named {shown(twice[0])}. Rename one. {_NAME_THE_HEADER}"
        )
    return replace(layout, names=names)


def _sample(layout: Layout, text: Text, first_line: int) -> list[Record]:
    """The leading records that aren't blank, as far as they can be read this way."""
    sample, size = list[Record](), 0
    try:
        for line, cells in layout.records(text, first_line):
            if content := "".join(cells).strip():
                sample.append((line, cells))
            if len(sample) == _SAMPLE_RECORDS or (size := size + len(content)) > 4 * TABLE_BYTES:
                break
    except DataError as error:
        if isinstance(error, _TooManyCellsError) and not sample:  # or it would pass for one column
            raise
    return sample


def _choose_delimiter(text: Text, samples: dict[str, list[Record]], usual: str) -> str:
    """The one that parts the most records into equally many cells, under something like a header."""
    scores = {}
    for delimiter, sample in samples.items():
        width = _usual_width(sample)
        alike = [cells for _, cells in sample if len(cells) == width]
        under_one_name = bool(sample) and len(sample[0][1]) == 1
        if width > 1 and not (under_one_name and all(map(is_number, alike[0]))):  # else: decimal commas
            scores[delimiter] = (len(alike) / len(sample) > 0.5, len(sample[0][1]) > 1, len(alike))
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "\t" in best:
        return "\t"  # which is never there by chance
    if len(best) > 1:
        raise fault(
            text.entry,
            samples[best[0]][0][0],
            f"both {best[0]!r} and {best[1]!r} part the lines evenly. State one with rt.Files(delimiter=...).",
        )
    if best:
        return best[0]
    first = samples[usual][:1]
    return _NO_DELIMITER if first and len(first[0][1]) == 1 else usual


def _usual_width(sample: list[Record]) -> int:
    return max(statistics.multimode(len(cells) for _, cells in sample), default=0)


def _filled(cells: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(cells) if cell.strip())


def _find_header(text: Text, sample: list[Record]) -> int:
    """The first record that reaches as far to the right as the rows do. A title is much shorter."""
    width = _usual_width(sample)
    first_full = next(cells for _, cells in sample if len(cells) == width)
    reach = max(_filled(first_full), statistics.median_high(_filled(cells) for _, cells in sample))
    at = next(index for index, (_, cells) in enumerate(sample) if _filled(cells) >= reach)
    for line, cells in sample[:at]:
        if _filled(cells) > max(1, reach // 2):
            cause = f"it may be a title or the header, since it has {_filled(cells)} cells and the rows have {reach}"
            raise fault(text.entry, line, f"{cause}. {_NAME_THE_HEADER}")
    line, cells = sample[at]
    one_word_above = at == 1 and line == sample[0][0] + 1 and len(" ".join(sample[0][1]).split()) == 1
    if one_word_above and len(sample[0][1]) == 1 and not any(map(is_number, sample[-1][1])):
        cause = (
            "it may be a title, or the header of one column. For one column, state rt.Files(delimiter='\\t')"
        )
        raise fault(text.entry, sample[0][0], f"{cause}. {_NAME_THE_HEADER}")
    if number := next(filter(is_number, cells), None):
        cause = f"the number {shown(number)} would be a column's name, so this may not be the header"
        raise fault(text.entry, line, f"{cause}. {_NAME_THE_HEADER}")
    return at
