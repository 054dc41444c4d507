"""Makes a command line of a job's `main`."""

import sys
from collections.abc import Callable
from typing import TypeVar

import tyro
from rich.console import Console
from rich.text import Text

from raytrainer._errors import ConfigError, Error

T = TypeVar("T")


def launch(main: Callable[..., T]) -> T:
    """Call `main` with its arguments taken from the command line, and turn errors into exit statuses.

    The status is 0 when finished, 1 on a failure, 2 for bad settings, 75 when interrupted and saved,
    and 130 after a second Ctrl-C.
    """
    try:
        return tyro.cli(main)
    except Error as error:
        message = Text.assemble((f"{type(error).__name__}: ", "bold red"), str(error))
        Console(stderr=True, highlight=False).print(message, soft_wrap=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
