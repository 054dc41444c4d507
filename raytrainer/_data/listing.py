"""Finds the files behind paths, folders and patterns, and tells their format."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import fs as pafs

from raytrainer._core.errors import DataError
from raytrainer._core.storage import Location
from raytrainer._data.options import Format, Options
from raytrainer._data.patterns import matching_files, split_pattern

log = logging.getLogger(__name__)

_EXTENSIONS: dict[Format, str] = {
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "csv": "csv",
    "tsv": "tsv tab",
    "jsonl": "jsonl ndjson json",
    "text": "txt text",
    "images": "jpg jpeg jfif png bmp gif tif tiff webp ppm pgm",
}
_FORMATS = {extension: name for name, all_ in _EXTENSIONS.items() for extension in all_.split()}
_OFTEN_NOTES = ("txt", "text", "json")
_MAGIC: dict[bytes, Format] = {b"PAR1": "parquet", b"ARRO": "arrow"}
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst)$", re.IGNORECASE)
_STRAY = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/)|(^|/)(readme|license|thumbs\.db|desktop\.ini)(\.(md|txt|rst))?$", re.IGNORECASE
)
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    """One file."""

    location: Location
    size: int
    relative: str
    """Its path below the folder or pattern that found it."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def extension(self) -> str:
        name = _COMPRESSED.sub("", self.location.name).lower()
        return name.rpartition(".")[2] if "." in name else ""

    @property
    def is_remote(self) -> bool:
        return not self.location.is_local

    def open(self) -> pa.NativeFile:
        """As it is stored."""
        file = self.location.open()
        if file.size() != self.size:
            file.close()
            raise DataError(f"{self} has changed since it was listed. Leave the data as it is during a run.")
        return file

    def open_plain(self) -> pa.NativeFile:
        """Without any compression, which is told by the first bytes. A compressed file can't seek."""
        file = self.open()
        start = file.read_at(4, 0) if self.size else b""
        file.seek(0)
        codec = next((codec for magic, codec in _COMPRESSIONS.items() if start.startswith(magic)), None)
        return pa.input_stream(file, codec, _BUFFER_BYTES) if codec else file


@contextmanager
def reading(file: Entry | Location, kind: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        cause = str(error).strip().rstrip(".")[:500]
        raise DataError(
            f"Can't read {file}{kind and ' as '}{kind}: {cause}. "
            "Replace the file if it is damaged or cut short, or state its format with rt.Files(format=...)."
        ) from None


def list_files(options: Options) -> tuple[Format, list[Entry]]:
    """The data's own order: the paths as given, and each folder's or pattern's files by name."""
    found: dict[Format, list[Entry]] = defaultdict(list)
    for path in options.listed_paths:
        kind, entries = _list(Location.parse(path), options.format)
        found[kind] += entries
    if len(found) > 1:
        raise DataError(
            f"The paths mix formats: {_examples(found)}. Give all files of a data set one format."
        )
    kind, entries = next(iter(found.items()), ("parquet", []))
    _look_for_mishaps(entries)
    return kind, entries


def _look_for_mishaps(entries: list[Entry]) -> None:
    """What a failed copy or an unpacking leaves behind. Spark writes files of no bytes on purpose."""
    empty, places = [entry for entry in entries if not entry.size], set(map(str, entries))
    if cut := [entry for entry in empty if _COMPRESSED.search(entry.relative)]:
        raise DataError(f"{cut[0]} has no bytes, so it was cut short. Replace the file, or remove it.")
    if empty:
        log.warning("%s has no bytes. If it should have rows, replace it.", empty[0])
    if twins := sorted(p for p in places if _COMPRESSED.search(p) and _COMPRESSED.sub("", p) in places):
        log.warning(
            "Reading both %s and its unpacked twin. If their rows are the same, remove one.", twins[0]
        )


def _list(place: Location, stated: Format | None) -> tuple[Format, list[Entry]]:
    with reading(place):
        info = place.filesystem.get_file_info(place.path)
        if info.is_file:
            entry = Entry(place, info.size, place.name)
            if kind := stated or _format_of(entry):
                return kind, [entry]
            raise DataError(
                f"The format of {place} is unknown. State one of {list(_EXTENSIONS)} with "
                "rt.Files(format=...), or save it as CSV or Parquet."
            )
        return _choose(place, _entries_under(place, info.type == pafs.FileType.Directory), stated)


def _entries_under(place: Location, is_folder: bool) -> list[Entry]:
    filesystem = place.filesystem
    root, parts = (place.path.rstrip("/"), []) if is_folder else split_pattern(filesystem, place.path)
    if not is_folder and not parts:
        raise DataError(f"There is no file or folder at {place}. Check the path.")
    infos = matching_files(filesystem, root, parts)
    scheme = "" if place.is_local else place.uri.partition("://")[0] + "://"
    entries = [
        Entry(Location(filesystem, path, scheme + path), size, path[len(root) + 1 :])
        for path, size in sorted({(info.path, info.size) for info in infos})
    ]
    return [entry for entry in entries if not _STRAY.search(entry.relative)]


def _choose(place: Location, entries: list[Entry], stated: Format | None) -> tuple[Format, list[Entry]]:
    # Spark's unfinished and bookkeeping files start with an underscore. So do some cameras' pictures.
    hidden = {e for e in entries if "/_" in f"/{e.relative}" and _FORMATS.get(e.extension) != "images"}
    entries = [entry for entry in entries if entry not in hidden]
    known: dict[Format, list[Entry]] = defaultdict(list)
    for entry in entries:
        if kind := _format_of(entry):
            known[kind].append(entry)
    if stated:
        known = {stated: known.get(stated) or entries} if entries else {}
    data = {
        kind: files for kind, files in known.items() if any(f.extension not in _OFTEN_NOTES for f in files)
    }
    if len(data := data or known) > 1:
        raise DataError(
            f"{place} mixes formats: {_examples(data)}. Choose one with rt.Files(format=...), or a pattern."
        )
    if not data:
        holds = (
            f" It holds {entries[0].relative}, whose format rt.Files(format=...) can state."
            if entries
            else ""
        )
        raise DataError(f"There are no data files at {place}.{holds} Check the path.")
    ((kind, chosen),) = data.items()
    if stated is None and any(entry.extension not in _OFTEN_NOTES for entry in chosen):
        chosen = [entry for entry in chosen if entry.extension not in _OFTEN_NOTES]
    if others := sorted({entry.relative for entry in entries} - {entry.relative for entry in chosen}):
        log.warning(
            "Leaving out %d files in %s that are not %s, such as %s.", len(others), place, kind, others[0]
        )
    if alike := sorted(entry.relative for entry in hidden if _FORMATS.get(entry.extension) == kind):
        log.warning(
            "Leaving out %d files in %s whose paths start with _, such as %s.", len(alike), place, alike[0]
        )
    return kind, chosen


def _format_of(entry: Entry) -> Format | None:
    """Hive and others write files with no extension."""
    if entry.extension in _FORMATS:
        return _FORMATS[entry.extension]
    with entry.open() as file:
        return _MAGIC.get(file.read(4))


def _examples(found: dict[Format, list[Entry]]) -> str:
    return ", ".join(f"{kind} ({entries[0].relative})" for kind, entries in found.items())
