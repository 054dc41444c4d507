"""A submitted job's working directory. Ray gives each node a copy of its own, and deletes them all afterwards."""

import os
import re
import sys
from collections.abc import Iterable

from raytrainer._core.errors import ConfigError

_COPY = re.compile(r".*/runtime_resources/working_dir_files/([^/]+)")


def is_submitted() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def check_lasting(path: str, setting: str, remedy: str) -> None:
    if _COPY.match(path):
        raise ConfigError(
            f"{setting} lies in the job's working directory, which Ray deletes after the job: {path}. {remedy}"
        )


def on_this_node(path: str) -> str:
    """A path in another node's copy becomes the same path in this one's."""
    if theirs := _COPY.match(path):
        for ours in filter(None, map(_COPY.fullmatch, sys.path)):
            if ours[1] == theirs[1]:
                return ours[0] + path[theirs.end() :]
    return path


def import_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


def adopt_import_paths(paths: Iterable[str]) -> None:
    """So that the modules beside a job file are found where the job file itself isn't run."""
    sys.path += [path for path in map(on_this_node, paths) if path not in sys.path and os.path.isdir(path)]
