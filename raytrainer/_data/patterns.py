"""Expands glob patterns. A path component that exists literally is never treated as a pattern."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pyarrow import fs as pafs

_WILDCARD = re.compile(r"[*?\[]")


def split_pattern(filesystem: pafs.FileSystem, path: str) -> tuple[str, list[str]]:
    """Returns the folder before the first wildcard, and the components from there on, if there are any."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _WILDCARD.search(part) and not _exists(filesystem, "/".join(parts[: index + 1])):
            return "/".join(parts[:index]), parts[index:]
    return path, []


def matching_files(filesystem: pafs.FileSystem, folder: str, parts: Sequence[str]) -> list[pafs.FileInfo]:
    """Returns the files under `folder` that match, and all files inside the folders that match."""
    if not parts or parts[0] == "**":
        below = _children(filesystem, folder, recursive=True)
        return [f for f in below if f.is_file and _fits(f.path[len(folder) + 1 :].split("/"), parts)]
    literal = filesystem.get_file_info(f"{folder}/{parts[0]}")
    if literal.type != pafs.FileType.NotFound:
        matches = [literal]
    else:
        children = _children(filesystem, folder, recursive=False) if _WILDCARD.search(parts[0]) else []
        matches = [child for child in children if fnmatchcase(child.base_name, parts[0])]
    files = [match for match in matches if match.is_file and len(parts) == 1]
    for match in matches:
        if match.type == pafs.FileType.Directory:
            files += matching_files(filesystem, match.path.rstrip("/"), parts[1:])
    return files


def _fits(names: Sequence[str], parts: Sequence[str]) -> bool:
    """Returns whether a file's path, or a folder above it, matches. `**` stands for any number of folders."""
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return _fits(names, parts[1:]) or _fits(names[1:], parts)
    return (names[0] == parts[0] or fnmatchcase(names[0], parts[0])) and _fits(names[1:], parts[1:])


def _exists(filesystem: pafs.FileSystem, path: str) -> bool:
    return filesystem.get_file_info(path).type != pafs.FileType.NotFound


def _children(filesystem: pafs.FileSystem, folder: str, recursive: bool) -> list[pafs.FileInfo]:
    return filesystem.get_file_info(
        pafs.FileSelector(folder or "/", allow_not_found=True, recursive=recursive)
    )
