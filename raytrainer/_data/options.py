"""Which files to read, and how. Users know it as `raytrainer.Files`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from raytrainer._core.checks import Checks, is_whole
from raytrainer._core.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa

Format = Literal["parquet", "arrow", "csv", "tsv", "jsonl", "text", "images"]
Path = str | os.PathLike[str]

_DELIMITED = ("csv", "tsv")
_FORMATS_OF_OPTIONS = {
    "types": ("parquet", "arrow", *_DELIMITED, "jsonl", "text"),
    "encoding": (*_DELIMITED, "jsonl", "text"),
    **dict.fromkeys(("delimiter", "quote", "decimal", "header", "names"), _DELIMITED),
    "missing": (*_DELIMITED, "jsonl"),
    **dict.fromkeys(("classes", "image_size"), ("images",)),
}


@dataclass(frozen=True)
class Options:
    paths: Path | Sequence[Path] = field(repr=False)
    """A path, URI or pattern, or a list of them."""
    _: KW_ONLY
    format: Format | None = None
    """Unset: by the files' extensions."""
    columns: Sequence[str] | None = None
    """The columns to read. Unset: all."""
    types: "Mapping[str, str | pa.DataType]" = field(default_factory=dict)
    """Arrow types by column, such as {"zip": "string"}. In JSON, "json" gives the values as they are written."""
    encoding: str | None = None
    """Of text. Unset: UTF-8, UTF-16 or Windows-1252, as the bytes show."""
    delimiter: str | None = None
    """Between a CSV's cells. Unset: a comma, semicolon, tab or bar, as the lines show."""
    quote: str | None = None
    """Around a CSV's cells, or "" for none. Unset: a double quote."""
    decimal: Literal[".", ","] | None = None
    """A CSV's decimal mark. The other one may then group thousands."""
    header: int | None = None
    """The line, from 1, that has a CSV's column names."""
    names: Sequence[str] | None = None
    """The column names of a CSV that has none, or in place of those on the line `header`."""
    missing: Sequence[str] | None = None
    """What stands for a missing value in CSV or JSON, besides an empty cell or null."""
    classes: Sequence[str] | None = None
    """The image folders in the order of their labels. Unset: by name."""
    image_size: tuple[int, int] | None = None
    """The height and width to resize images to."""

    def __post_init__(self) -> None:
        check = Checks(self)
        paths = list(self.paths) if isinstance(self.paths, list | tuple) else [self.paths]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            check.refuse("paths", "a path, URI or pattern, or a list of them")
        check.choice("format", None, *get_args(Format))
        check.choice("decimal", None, ".", ",")
        check.whole("header", least=1, optional=True)
        check.text("encoding")
        for name in ("columns", "names", "classes", "missing"):
            _check_names(check, name, getattr(self, name))
        if self.delimiter is not None and not _is_mark(self.delimiter):
            check.refuse("delimiter", "one character")
        if self.quote not in (None, "") and (not _is_mark(self.quote) or self.quote == self.delimiter):
            check.refuse("quote", "one character other than the delimiter, or '' for none")
        size = self.image_size
        if size is not None and not (
            isinstance(size, tuple | list) and len(size) == 2 and all(is_whole(n) and n > 0 for n in size)
        ):
            check.refuse("image_size", "a height and a width in pixels")
        try:
            b"a".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            check.refuse("encoding", "a name that Python knows, such as 'cp1251'")
        check.mapping("types")
        check.store("types", {name: _arrow_type(check, kind) for name, kind in self.types.items()})

    def check_applies(self, format: Format) -> None:
        """Refuses an option that these files would ignore."""
        for name, formats in _FORMATS_OF_OPTIONS.items():
            if format not in formats and getattr(self, name) not in (None, {}):
                raise ConfigError(
                    f"Files.{name} is for {', '.join(formats)}, but the format of {self.listed_paths[0]} is {format}. "
                    "Leave it out, or state the right rt.Files(format=...)."
                )
        if format != "jsonl" and _json_type() in self.types.values():
            raise ConfigError(
                f"Files.types has 'json', which is for jsonl, but the format of {self.listed_paths[0]} is {format}. "
                "Read the column as text, and parse it in collate."
            )

    @property
    def listed_paths(self) -> list[str]:
        return [str(path) for path in (self.paths if isinstance(self.paths, list | tuple) else [self.paths])]


def _check_names(check: Checks, option: str, names: Any) -> None:
    if names is None:
        return
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not listed or len(set(names)) < len(names) or not (names or option == "missing"):
        check.refuse(option, "a list of texts, all different")
    check.store(option, tuple(names))


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


def _json_type() -> "pa.DataType":
    from raytrainer._data.extension_types import JSON

    return JSON


def _arrow_type(check: Checks, kind: Any) -> "pa.DataType":
    import pyarrow as pa

    if isinstance(kind, pa.DataType):
        return kind
    try:
        return _json_type() if kind == "json" else pa.type_for_alias(kind)
    except (AttributeError, TypeError, ValueError):
        check.refuse("types", "Arrow types or their names, such as 'string', 'int64', 'float32' or 'json'")
