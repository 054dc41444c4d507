"""Infers each CSV column's type from its cells in all the files, and refuses cells that are ambiguous."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from raytrainer._core.errors import DataError
from raytrainer._data import value_types
from raytrainer._data.file_entry import FileEntry
from raytrainer._data.formats.csv.cells import (
    NON_NUMERIC_CATEGORIES,
    CellStats,
    Converter,
    Example,
    count_cells,
    is_numeric,
    is_text,
)
from raytrainer._data.formats.csv.parser import Layout
from raytrainer._data.formats.line_errors import abbreviate, line_error
from raytrainer._data.options import Options
from raytrainer._data.training_schema import TrainingSchema

log = logging.getLogger(__name__)


class FileColumn(NamedTuple):
    """The statistics of one column in one file, with what is needed to point at its cells in a message."""

    name: str
    entry: FileEntry
    layout: Layout
    stats: CellStats

    def error(self, example: Example, cause: str) -> DataError:
        return line_error(self.entry, example.line, f"{self.name!r} has {abbreviate(example.value)}{cause}")

    def header_hint(self, example: Example) -> str:
        is_first_row = example.line == self.layout.header + 1
        return " If this line is the header, state rt.Files(header=...)." if is_first_row else ""


def infer_column_types(
    columns: Mapping[str, Sequence[FileColumn]], options: Options, training_schema: TrainingSchema
) -> tuple[dict[tuple[FileEntry, str], Converter], TrainingSchema]:
    """Returns a converter for each column of each file, and the schema that other splits should follow."""
    stated = _stated_types(options, training_schema)
    numeric = _numeric_columns(columns, stated, training_schema)
    numeric_parts = [part for parts in numeric.values() for part in parts]
    marks = _choose_decimal_marks(numeric_parts, options.decimal, training_schema.decimal_commas)
    # "NA" may be Namibia, so in a text column it is missing only if numeric columns use it that way too.
    markers = set(training_schema.gaps).union(
        *(part.stats.missing_markers for part in numeric_parts if part.stats.numbers)
    )

    converters, texts, floats = {}, [], []
    for name, parts in columns.items():
        kind = stated.get(name) or (_number_type(parts, marks) if name in numeric else _other_type(parts))
        if kind == pa.string():
            texts.append(name)
        if kind == pa.float64() and any(column.stats.counts for column in parts):
            floats.append(name)
        for column in parts:
            missing = column.stats.missing_markers
            if options.missing is None and is_text(kind):
                missing = (
                    set() if name in options.types or name in training_schema.stated else missing & markers
                )
            mark = marks.get((column.entry, name), ".")
            converters[column.entry, name] = Converter(kind, tuple(missing), mark)

    commas = sorted({part.layout.delimiter for part in numeric_parts if marks[part.entry, part.name] == ","})
    inferred = TrainingSchema(texts=texts, floats=floats, gaps=sorted(markers - {""}), decimal_commas=commas)
    return converters, inferred


def _stated_types(options: Options, training: TrainingSchema) -> dict[str, pa.DataType]:
    """Returns the types that the user's options or the training data fix in advance. The options win."""
    texts = [*training.texts, *(name for name, kind in training.types.items() if kind == value_types.TEXT)]
    floats = dict.fromkeys(training.floats, pa.float64())
    return {**dict.fromkeys(texts, pa.string()), **floats, **options.types}


def _numeric_columns(
    columns: Mapping[str, Sequence[FileColumn]], stated: dict[str, pa.DataType], training: TrainingSchema
) -> dict[str, Sequence[FileColumn]]:
    """Returns the columns that hold numbers."""
    # If a column was numeric in training, a few text cells are errors and don't make it a text column.
    numbers = [name for name, kind in training.types.items() if value_types.is_number(kind)]
    expected = {name: pa.float64() for name in numbers if _are_mostly_numbers(columns.get(name, ()))} | stated
    expected = dict.fromkeys(_columns_with_a_stray_row(columns, expected), pa.float64()) | expected
    return {name: parts for name, parts in columns.items() if _holds_numbers(parts, expected.get(name))}


def _columns_with_a_stray_row(
    columns: Mapping[str, Sequence[FileColumn]], stated: Collection[str]
) -> list[str]:
    """Returns the numeric columns whose only text cells are on one shared line, such as a row of units."""
    by_line = defaultdict[tuple[FileEntry, int], list[str]](list)
    for name, parts in columns.items():
        if name in stated or any(column.stats.counts.get("text", 0) > 1 for column in parts):
            continue
        for column in parts:
            if column.stats.counts.get("text") == 1 < column.stats.numbers:
                by_line[column.entry, column.stats.examples["text"].line].append(name)
    return [name for names in by_line.values() if len(names) > 1 for name in names]


def _are_mostly_numbers(parts: Sequence[FileColumn]) -> bool:
    column_stats = [column.stats for column in parts]
    numbers = sum(stats.numbers for stats in column_stats) + count_cells(column_stats, "amount")
    return numbers >= max(
        count_cells(column_stats, "boolean", "text"), min(1, count_cells(column_stats, "placeholder"))
    )


def _holds_numbers(parts: Sequence[FileColumn], stated: pa.DataType | None) -> bool:
    """Returns whether a column is numeric. If only most cells are numbers, it warns or raises."""
    if not (is_numeric(stated) if stated else _are_mostly_numbers(parts)):
        return False
    if not stated and (coded := [column for column in parts if "text" in column.stats.counts]):
        _warn_of_text(coded[0])
        return False
    for column in parts:
        if odd := [
            column.stats.examples[category]
            for category in NON_NUMERIC_CATEGORIES
            if category in column.stats.counts
        ]:
            raise column.error(
                min(odd),
                ", which is no plain number, in a column of numbers. Mend it, list it in rt.Files(missing=[...]) if it "
                f"stands for a gap, or read the column as text with rt.Files(types={{{column.name!r}: 'string'}})."
                + column.header_hint(min(odd)),
            )
    return True


def _warn_of_text(column: FileColumn) -> None:
    example = column.stats.examples["text"]
    cause = (
        ", so the column is read as text, though most of it is numbers. If it should be numbers, mend the cell or "
        f"list it in rt.Files(missing=[...]). If not, rt.Files(types={{{column.name!r}: 'string'}}) says so."
    )
    log.warning("%s", column.error(example, cause + column.header_hint(example)))


def _choose_decimal_marks(
    numeric: Sequence[FileColumn], stated: str | None, commas_in_training: Sequence[str]
) -> dict[tuple[FileEntry, str], str]:
    """Returns the decimal mark for each column of each file.

    A file has one mark. Its own numbers decide, or else those of the other files that have the same delimiter.
    """
    own_marks: dict[FileEntry, str] = {}
    by_delimiter: dict[str, set[str]] = {}
    for column in numeric:
        for mark, example in sorted(column.stats.decimal_marks().items(), key=lambda item: item[1]):
            if mark != (own := own_marks.setdefault(column.entry, stated or mark)):
                cause = f", but the file's decimal mark is {own!r}. Mend it, or state rt.Files(decimal=..., types=...)."
                raise column.error(example, cause)
            by_delimiter.setdefault(column.layout.delimiter, set()).add(mark)
    for delimiter in commas_in_training:
        by_delimiter.setdefault(delimiter, {","})
    decimal_marks, guesses = {}, []
    for column in numeric:
        others, examples = by_delimiter.get(column.layout.delimiter, set()), column.stats.examples
        known = stated or own_marks.get(column.entry) or (min(others) if len(others) == 1 else None)
        ambiguous = [
            examples[category] for category in ("ambiguous ,", "ambiguous .") if category in examples
        ]
        if not known and ambiguous:
            cause = ", which may have a decimal mark or group thousands. State rt.Files(decimal='.') or (decimal=',')."
            ambiguity, delimiter = column.error(ambiguous[0], cause), column.layout.delimiter
            # A program that writes 1.234 as a fraction would write 7 as 7.000, so a bare 7 casts doubt on it.
            if (
                "ambiguous ," in examples
                or others
                or delimiter == ";"
                or (delimiter != "," and "integer" in examples)
            ):
                raise ambiguity
            if delimiter != ",":
                guesses.append(ambiguity)
        decimal_marks[column.entry, column.name] = known or "."
    if guesses:
        log.warning("Taking the point for a decimal mark. %s", guesses[0])
    return decimal_marks


def _number_type(
    parts: Sequence[FileColumn], decimal_marks: Mapping[tuple[FileEntry, str], str]
) -> pa.DataType:
    integers = all(
        column.stats.has_only_integers(decimal_marks[column.entry, column.name]) for column in parts
    )
    limit, holder = ("64 bits", "an integer") if integers else ("53 bits", "a column with gaps or fractions")
    for column in parts:
        if huge := column.stats.examples.get(limit):
            remedy = f"State rt.Files(types={{{column.name!r}: 'string'}}), or 'float64' to round it."
            raise column.error(huge, f", which is past {limit}, too much for {holder}. {remedy}")
    return pa.int64() if integers else pa.float64()


def _other_type(parts: Sequence[FileColumn]) -> pa.DataType:
    return pa.bool_() if all(set(column.stats.counts) <= {"boolean"} for column in parts) else pa.string()
