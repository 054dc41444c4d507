"""Splits an epoch into steps and steps into micro-batches, and assigns the micro-batches to workers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from raytrainer._core.settings import Plan


def count_steps(rows: int, plan: Plan) -> int:
    return rows // plan.batch_size if plan.drop_last else -(-rows // plan.batch_size)


def total_steps(rows: int | None, plan: Plan) -> int | None:
    """Returns the number of steps in the run if an epoch has `rows` rows, or None if that isn't known."""
    if rows is None or plan.epochs is None:
        return plan.steps
    return min(filter(None, [plan.steps, plan.epochs * count_steps(rows, plan)]), default=0)


def cut(positions: range, size: int) -> Iterator[range]:
    """Splits a range into consecutive ranges of `size`. The last may be shorter."""
    return (positions[start : start + size] for start in range(0, len(positions), size))


def micro_batches(step: range, plan: Plan) -> list[range]:
    """Splits a step into micro-batches.

    A last micro-batch of one row is merged into the one before it, since BatchNorm raises on a single row.
    """
    parts = list(cut(step, plan.micro_batch_size or plan.batch_size))
    if len(parts) > 1 and len(parts[-1]) == 1 < len(parts[-2]):
        parts[-2:] = [range(parts[-2].start, step.stop)]
    return parts


def deal(count: int, workers: int) -> tuple[range, ...]:
    """Gives `count` items to the ranks in turn."""
    return tuple(range(rank, count, workers) for rank in range(workers))


def split_evenly(count: int, workers: int) -> tuple[range, ...]:
    """Splits `count` items into a contiguous range for each rank. Lower ranks take the remainder."""
    each, odd = divmod(count, workers)
    ends = accumulate((each + (rank < odd) for rank in range(workers)), initial=0)
    return tuple(range(start, stop) for start, stop in pairwise(ends))


def split_in_proportion(count: int, shares: Sequence[int]) -> tuple[range, ...]:
    """Splits `count` items into a contiguous range for each rank. If the shares add up to `count`, they are exact."""
    total = sum(shares)
    ends = ((2 * count * end + total) // (2 * total) for end in accumulate(shares, initial=0))
    return tuple(range(start, stop) for start, stop in pairwise(ends))
