"""Finds Parquet files, checks them before any work starts, and reads them piece by piece."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs as pafs

from raytrainer._errors import DataError
from raytrainer._secrets import redact
from raytrainer._storage import Location

log = logging.getLogger(__name__)

_PIECE_BYTES = 1 << 26
_MAGIC = b"PAR1"
_EXTENSIONS = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class Piece:
    """Some row groups of one file."""

    file: Location
    row_groups: tuple[int, ...]
    rows: int
    size: int
    schema: pa.Schema
    """What all the files' pieces are read as."""

    def read(self) -> pa.Table:
        with _reading(self.file), self.file.open() as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            table = file.read_row_groups(self.row_groups, columns=self.schema.names)
            return table.select(self.schema.names).cast(self.schema).combine_chunks()


def find_pieces(paths: Sequence[str | os.PathLike[str]]) -> list[Piece]:
    """The data's own order: the paths as given, and each folder's or pattern's files by name."""
    files = [file for path in paths for file in _expand(Location.parse(path))]
    footers = [_footer(file) for file in files]
    schema = _common_schema(
        [(file, footer) for file, footer in zip(files, footers, strict=True) if footer.num_rows]
    )
    pieces = []
    for file, footer in zip(files, footers, strict=True):
        groups, rows, size = list[int](), 0, 0
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            groups, rows, size = [*groups, index], rows + group.num_rows, size + group.total_byte_size
            if rows and (size >= _PIECE_BYTES or index == footer.num_row_groups - 1):
                pieces.append(Piece(file, tuple(groups), rows, size, schema))
                groups, rows, size = [], 0, 0
    return pieces


def _expand(place: Location) -> list[Location]:
    with _reading(place):
        kind = place.filesystem.get_file_info(place.path).type
        if kind == pafs.FileType.File:
            return [place]
        if kind == pafs.FileType.Directory:
            root, found = place.path, _walk(place.filesystem, place.path)
        elif wildcard := re.search(r"[*?\[]", place.path):
            root = place.path[: wildcard.start()].rpartition("/")[0]
            matches = ArrowFSWrapper(place.filesystem).glob(place.path)
            found = sorted({path for match in matches for path in _walk(place.filesystem, match)})
        else:
            raise DataError(f"There is no file or folder at {place}. Check the path.")
        visible = [path for path in found if not re.search(r"/[._]", path[len(root) :])]
        files = [Location(place.filesystem, path, path) for path in visible]
        chosen = [file for file in files if file.name.lower().endswith(_EXTENSIONS) or _has_magic(file)]
    others = sorted(file.name for file in set(files) - set(chosen))
    if not chosen:
        holds = f" It holds {', '.join(others[:3])}, and only Parquet files are read." if others else ""
        raise DataError(
            f"There are no Parquet files at {place}.{holds} Check the path, or pass a Ray data set."
        )
    if others:
        log.warning(
            "Leaving out %d files in %s that are not Parquet, such as %s.", len(others), place, others[0]
        )
    return chosen


def _walk(filesystem: pafs.FileSystem, path: str) -> list[str]:
    if filesystem.get_file_info(path).is_file:
        return [path]
    return sorted(
        info.path
        for info in filesystem.get_file_info(pafs.FileSelector(path, recursive=True))
        if info.is_file
    )


def _has_magic(file: Location) -> bool:
    """Hive and others write Parquet files with no extension."""
    with file.open() as source:
        return source.read(len(_MAGIC)) == _MAGIC


def _footer(file: Location) -> pq.FileMetaData:
    with _reading(file), file.open() as source:
        return pq.read_metadata(source)


def _common_schema(footers: Sequence[tuple[Location, pq.FileMetaData]]) -> pa.Schema:
    common = pa.schema([])
    for file, footer in footers:
        schema = footer.schema.to_arrow_schema()
        schema = pa.schema([field for field in schema if not field.name.startswith("__index_level_")])
        if len(set(schema.names)) < len(schema.names):
            raise DataError(f"{file} has two columns of one name, among {schema.names}. Rename one.")
        if common.names and set(schema.names) != set(common.names):
            raise DataError(
                f"{file} has the columns {schema.names}, but {footers[0][0]} has {common.names}. "
                "All files of a data set need the same columns."
            )
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{file} clashes with the files before it: {error}. Give each column one type."
            ) from None
    return common


@contextmanager
def _reading(file: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            redact(f"Can't read {file} as Parquet: {str(error).strip().rstrip('.')}. ")
            + "Replace the file if it is damaged. For other formats, pass a Ray data set or a table."
        ) from None
