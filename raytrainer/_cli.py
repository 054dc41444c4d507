"""Command lines: a job's, made from its `main`, and the `raytrainer` command."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import tyro
from rich.console import Console
from rich.text import Text

import raytrainer
from raytrainer._errors import ConfigError, Error

T = TypeVar("T")


def launch(main: Callable[..., T]) -> T:
    """Call `main` with its arguments taken from the command line, and turn errors into exit statuses.

    The status is 0 when finished, 1 on a failure, 2 for bad settings, 75 when interrupted and saved,
    and 130 after a second Ctrl-C.
    """
    with _errors_as_statuses():
        return tyro.cli(main)


def main() -> None:
    # argparse, since all that follows the job file belongs to the job.
    parser = argparse.ArgumentParser(prog="raytrainer")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "drill",
        help="check that a job keeps its result when its workers fail",
        description="Run a job in bitwise mode, calmly and then while killing, freezing, draining and adding "
        "its workers. The exit status is 0 if both runs end in the same weights, and 1 if not.",
    )
    command.add_argument("--faults", type=int, default=3, help="workers to strike (default: 3)")
    command.add_argument("--seed", type=int, default=0, help="seeds the schedule of faults (default: 0)")
    command.add_argument("job", type=Path, help="a Python file that calls raytrainer.fit")
    command.add_argument("flags", nargs=argparse.REMAINDER, help="the job's own flags")
    arguments = parser.parse_args()
    with _errors_as_statuses():
        from raytrainer._drill import drill

        drill(arguments.job, arguments.flags, faults=arguments.faults, seed=arguments.seed)


@contextmanager
def _errors_as_statuses() -> Iterator[None]:
    try:
        yield
    except Error as error:
        message = Text.assemble((f"{_public_name(error)}: ", "bold red"), str(error))
        Console(stderr=True, highlight=False).print(message, soft_wrap=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _public_name(error: Error) -> str:
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in raytrainer.__all__)
