"""Handles paths in a Ray job's working directory, which Ray copies to each node and deletes after the job."""

import os
import re
import sys
from collections.abc import Iterable

from raytrainer._core.errors import ConfigError

_WORKING_DIR = re.compile(r".*/runtime_resources/working_dir_files/([^/]+)")


def is_submitted() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def check_lasting(path: str, setting: str, remedy: str) -> None:
    """Refuse a path that Ray will delete when the job ends."""
    if _WORKING_DIR.match(path):
        raise ConfigError(
            f"{setting} lies in the job's working directory, which Ray deletes after the job: {path}. {remedy}"
        )


def on_this_node(path: str) -> str:
    """Translate a path in another node's copy of the working directory to this node's copy."""
    if theirs := _WORKING_DIR.match(path):
        for ours in filter(None, map(_WORKING_DIR.fullmatch, sys.path)):
            if ours[1] == theirs[1]:
                return ours[0] + path[theirs.end() :]
    return path


def import_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


def adopt_import_paths(paths: Iterable[str]) -> None:
    """Add the driver's import paths, so that a worker finds the modules beside the job file."""
    sys.path += [path for path in map(on_this_node, paths) if path not in sys.path and os.path.isdir(path)]
