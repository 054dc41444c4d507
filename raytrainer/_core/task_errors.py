"""Turns an exception in the user's code into one `TaskError` that says where it happened."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from raytrainer._core.errors import Error, PeerLostError, TaskError, users_traceback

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
    "can't allocate memory": "It ran out of memory. Lower Plan.micro_batch_size.",
}


@contextmanager
def as_task_error(
    place: Callable[[], str], hint: Callable[[Exception], str | None] = lambda _: None
) -> Iterator[None]:
    """Turn an exception into a `TaskError`. `place` says where it happened, and `hint` may suggest a remedy."""
    try:
        yield
    except (Error, PeerLostError):
        raise
    except Exception as error:
        advice = hint(error) or _common_hint(error)
        text = f"{place()} raised {type(error).__name__}:\n\n{users_traceback(error)}"
        raise TaskError(f"{text}\n\n{advice}" if advice else text) from None


def missing_column_hint(error: Exception, columns: Collection[str]) -> str | None:
    if isinstance(error, KeyError) and columns:
        return f"If that key is meant to be a column, the data has only these: {list(columns)}."
    return None


def _common_hint(error: Exception) -> str | None:
    message = (
        "can't allocate memory" if isinstance(error, MemoryError | torch.OutOfMemoryError) else str(error)
    )
    return next((hint for symptom, hint in _HINTS.items() if symptom in message), None)
