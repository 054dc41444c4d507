"""Turns an exception in the user's code into one `TaskError` that says where it happened."""

import errno
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from raytrainer._core.errors import Error, PeerLostError, TaskError, WorkerMemoryError, users_traceback

_HINTS = {
    "Expected more than 1 value per channel": (
        "A micro-batch had one row. Raise Plan.micro_batch_size, or set Plan(drop_last=True) if it was an "
        "epoch's last step."
    ),
    "does not have a deterministic implementation": (
        "Plan(bitwise=True), like the drill, allows only operations that give the same bits each time. Use "
        "another operation, run that one on the CPU, or leave bitwise off."
    ),
    "device-side assert triggered": (
        "A GPU reports an error late, so the traceback may not show its cause. Most often an index or a label is "
        "out of range. Cluster(device='cpu'), or CUDA_LAUNCH_BLOCKING=1 on the nodes, shows the line."
    ),
}
_HOST_SYMPTOMS = ("can't allocate memory", "Cannot allocate memory", "std::bad_alloc")
_DEVICE_SYMPTOMS = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "MPS backend out of memory")


@contextmanager
def as_task_error(
    place: Callable[[], str],
    hint: Callable[[Exception], str | None] = lambda _: None,
    workers: Callable[[], int] = lambda: 0,
) -> Iterator[None]:
    """Turn an exception into a `TaskError`. `place` says where it happened, and `hint` may suggest a remedy.

    `workers` gives the group's size for a `WorkerMemoryError`.
    """
    try:
        yield
    except (Error, PeerLostError):
        raise
    except Exception as error:
        advice = hint(error) or _common_hint(error)
        text = f"{place()} raised {type(error).__name__}:\n\n{users_traceback(error)}"
        if is_out_of_memory(error):
            text = f"{text}\n\nIt ran out of memory. {advice or ''}".rstrip()
            raise WorkerMemoryError.in_group_of(workers(), text) from None
        raise TaskError(f"{text}\n\n{advice}" if advice else text) from None


def missing_column_hint(error: Exception, columns: Collection[str]) -> str | None:
    if isinstance(error, KeyError) and columns:
        return f"If that key is meant to be a column, the data has only these: {list(columns)}."
    return None


def is_out_of_memory(error: BaseException) -> bool:
    return is_out_of_host_memory(error) or (
        isinstance(error, torch.OutOfMemoryError) or _shows(error, _DEVICE_SYMPTOMS)
    )


def is_out_of_host_memory(error: BaseException) -> bool:
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or is_refused or _shows(error, _HOST_SYMPTOMS)


def _shows(error: BaseException, symptoms: Collection[str]) -> bool:
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in symptoms)


def _common_hint(error: Exception) -> str | None:
    return next((hint for symptom, hint in _HINTS.items() if symptom in str(error)), None)
