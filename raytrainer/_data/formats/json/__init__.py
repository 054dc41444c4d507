"""Reads JSON Lines, and files that are one JSON array of objects."""

from raytrainer._data.formats.json.file import JsonLinesFile

__all__ = ["JsonLinesFile"]
