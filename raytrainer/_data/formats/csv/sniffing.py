"""Guesses a CSV file's encoding, delimiter and header. `sniff` is the only entry point.

The standard library's `csv.Sniffer` can't do this job: it knows no title lines, and it picks a delimiter where
the file is ambiguous and should be refused.
"""

import re
import statistics
from collections import Counter
from dataclasses import replace

from raytrainer._core.errors import DataError
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.base import TABLE_BYTES
from raytrainer._data.formats.csv.cells import is_number
from raytrainer._data.formats.csv.parser import Layout, Record, TooManyCellsError
from raytrainer._data.formats.line_errors import abbreviate, line_error
from raytrainer._data.formats.text import Text
from raytrainer._data.options import Options

_DELIMITERS = ",;\t|"
# A file of one column is parsed with NUL as its delimiter, since valid text never has one.
_NO_DELIMITER = "\0"
_SAMPLE_RECORDS = 100
_NAME_THE_HEADER = (
    "Give the header's line with rt.Files(header=...), or for a file without one, rt.Files(names=...)."
)


def sniff(entry: FileEntry, options: Options) -> Layout:
    """Returns the file's layout. It guesses what `options` leave unset, and raises if the file is ambiguous."""
    text = Text.scan(entry, options.encoding)
    usual_delimiter = "\t" if options.format == "tsv" or entry.extension in ("tsv", "tab") else ","
    # Excel may state the delimiter in a first line such as "sep=;".
    hint = re.fullmatch(r"sep=(.)\s*", next(text.lines(), ""), re.IGNORECASE)
    first_line = options.header or (2 if hint else 1)
    stated = options.delimiter or (hint and hint[1])
    samples = {
        delimiter: _sample(Layout(text, delimiter, options.quote), first_line)
        for delimiter in stated or _DELIMITERS
    }
    delimiter = stated or _choose_delimiter(text, samples, usual_delimiter)
    layout = Layout(text, delimiter, options.quote)
    sample = samples.get(delimiter) or _sample(layout, first_line)
    if options.names:
        return replace(layout, header=options.header or first_line - 1, names=tuple(options.names))
    if not sample:
        # Either every line is blank, or parsing raises the error that emptied the sample.
        for _ in layout.records(first_line):
            pass
        if options.header:
            raise line_error(text.entry, options.header, f"nothing is there, or after it. {_NAME_THE_HEADER}")
        return layout
    return _with_header(layout, sample, 0 if options.header else _find_header(text, sample))


def _with_header(layout: Layout, sample: list[Record], at: int) -> Layout:
    """Returns the layout with `sample[at]` as its header."""
    line, cells = sample[at]
    layout = replace(
        layout,
        header=line,
        padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]),
        title=layout.delimiter.join(filter(None, sample[0][1])) if at else "",
    )
    names = tuple(cell.strip() for cell in next(layout.records(line))[1])
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise line_error(
            layout.text.entry,
            line,
            f"two columns are named {abbreviate(twice[0])}. Rename one. {_NAME_THE_HEADER}",
        )
    return replace(layout, names=names)


def _sample(layout: Layout, first_line: int) -> list[Record]:
    """Returns the first records that aren't blank, stopping at any that this layout can't parse."""
    sample, size = list[Record](), 0
    try:
        for line, cells in layout.records(first_line):
            if content := "".join(cells).strip():
                sample.append((line, cells))
            if len(sample) == _SAMPLE_RECORDS or (size := size + len(content)) > 4 * TABLE_BYTES:
                break
    except DataError as error:
        # An overly wide first row must fail, or the file would be read as one column.
        if isinstance(error, TooManyCellsError) and not sample:
            raise
    return sample


def _choose_delimiter(text: Text, samples: dict[str, list[Record]], usual: str) -> str:
    """Returns the delimiter that splits the most records into the same number of cells."""
    scores = {}
    for delimiter, sample in samples.items():
        width = _usual_width(sample)
        alike = [cells for _, cells in sample if len(cells) == width]
        under_one_name = bool(sample) and len(sample[0][1]) == 1
        # Rows of numbers under a single name are one column with decimal commas.
        if width > 1 and not (under_one_name and all(map(is_number, alike[0]))):
            scores[delimiter] = (len(alike) / len(sample) > 0.5, len(sample[0][1]) > 1, len(alike))
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "\t" in best:
        # A tab wins a tie, since text rarely has one by chance.
        return "\t"
    if len(best) > 1:
        raise line_error(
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


def _filled_width(cells: list[str]) -> int:
    """Returns the number of cells up to the last one that isn't blank."""
    return max(index + 1 for index, cell in enumerate(cells) if cell.strip())


def _find_header(text: Text, sample: list[Record]) -> int:
    """Returns the index of the first record that is as wide as the rows. Narrower ones above it are titles."""
    width = _usual_width(sample)
    first_full = next(cells for _, cells in sample if len(cells) == width)
    reach = max(
        _filled_width(first_full), statistics.median_high(_filled_width(cells) for _, cells in sample)
    )
    at = next(index for index, (_, cells) in enumerate(sample) if _filled_width(cells) >= reach)
    for line, cells in sample[:at]:
        if (filled := _filled_width(cells)) > max(1, reach // 2):
            cause = f"it may be a title or the header, since it has {filled} cells and the rows have {reach}"
            raise line_error(text.entry, line, f"{cause}. {_NAME_THE_HEADER}")
    line, cells = sample[at]
    one_word_above = at == 1 and line == sample[0][0] + 1 and len(" ".join(sample[0][1]).split()) == 1
    if one_word_above and len(sample[0][1]) == 1 and not any(map(is_number, sample[-1][1])):
        cause = (
            "it may be a title, or the header of one column. For one column, state rt.Files(delimiter='\\t')"
        )
        raise line_error(text.entry, sample[0][0], f"{cause}. {_NAME_THE_HEADER}")
    if number := next(filter(is_number, cells), None):
        cause = f"the number {abbreviate(number)} would be a column's name, so this may not be the header"
        raise line_error(text.entry, line, f"{cause}. {_NAME_THE_HEADER}")
    return at
