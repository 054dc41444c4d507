"""Reads CSV and TSV files. Code outside this folder uses only `CsvFile`.

`sniffing.sniff` guesses a file's encoding and layout, and `parser` splits the file into cells. `cells` counts the
integers, fractions and text in each column, and `column_types` picks each column's type from those counts.
"""

from raytrainer._data.formats.csv.file import CsvFile

__all__ = ["CsvFile"]
