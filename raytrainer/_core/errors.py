"""The exceptions that raytrainer raises. Each message names the cause, the place and the remedy."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from raytrainer._core.secrets import redact

if TYPE_CHECKING:
    from raytrainer._core.result import Result

_PACKAGE = Path(__file__).parents[1]


class Error(Exception):
    """The base of every failure that raytrainer reports."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class ConfigError(Error):
    """The settings are impossible, or differ from those of the run being resumed."""


class DataError(Error):
    """The data is missing, empty or unreadable."""


class TaskError(Error):
    """The task or a callback raised, or broke its contract."""


class CheckpointError(Error):
    """A checkpoint can't be written or read."""


class ClusterError(Error):
    """The cluster can't provide the workers."""


class Interrupted(SystemExit):
    """A signal stopped the run before its end. `result` holds what it had reached.

    It is a `SystemExit` with status 75 (try again later), so no `except Exception` lets a script
    go on with half a model.
    """

    def __init__(self, result: "Result") -> None:
        super().__init__(75)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.reason} at step {self.result.steps}"

    def __reduce__(self) -> tuple[type["Interrupted"], tuple["Result"]]:
        return Interrupted, (self.result,)


class NoUpdatesError(TaskError):
    """Too many steps in a row were skipped, so the run is making no progress."""


class NonFiniteUpdateError(TaskError):
    """An update made a weight NaN or infinite. The arguments are the step, the `minimize` call and the weight."""


class WorkerMemoryError(TaskError):
    """A worker ran out of memory."""

    workers = 0
    """The size of its group, or 0 where that had no bearing on it."""

    @classmethod
    def in_group_of(cls, workers: int, message: str) -> "WorkerMemoryError":
        error = cls(message)
        error.workers = workers
        return error


class UnsharedStorageError(ConfigError):
    """A node can't use the run's storage."""


class DamagedError(CheckpointError):
    """Stored bytes are missing or fail their checksum. An older checkpoint may still be usable."""


class MissingDeviceError(ConfigError):
    """A machine lacks the device that was asked for."""


class DeviceLostError(ClusterError):
    """A worker's GPU has failed. The worker's process can't use it again, but a new process may."""

    @classmethod
    def of(cls, cause: Exception) -> "DeviceLostError":
        first_line = str(cause).partition("\n")[0]  # the rest is advice for debugging one's own kernels
        return cls(f"The GPU failed ({first_line}). Check the machine's log for Xid errors")


class PeerLostError(Exception):
    """Communication failed because another worker is gone. That worker's failure is the root cause."""


class WorkersLostError(Exception):
    """Workers are gone through no fault of the user's code, so the run may regroup and go on."""


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Report any exception from parsing stored bytes as a `DamagedError`, even if their checksum was right."""
    try:
        yield
    except (Error, OSError, MemoryError):
        raise
    except Exception:
        raise DamagedError(f"{what} is cut short or garbled") from None


def users_traceback(error: BaseException) -> str:
    """Format `error` without the frames of raytrainer that merely called the user's code."""
    report = traceback.TracebackException.from_exception(error)
    *callers, last = report.stack
    report.stack[:] = [*(frame for frame in callers if not _is_internal(Path(frame.filename))), last]
    return "".join(report.format()).rstrip()


def _is_internal(file: Path) -> bool:
    return file.is_relative_to(_PACKAGE) or file.name == "contextlib.py"
