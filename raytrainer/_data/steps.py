"""Cuts an epoch's positions into steps, steps into micro-batches, and deals those to workers."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from raytrainer._core.settings import Plan


def count_steps(rows: int, plan: Plan) -> int:
    return rows // plan.batch_size if plan.drop_last else -(-rows // plan.batch_size)


def total_steps(rows: int | None, plan: Plan) -> int | None:
    """The run's length, where an epoch has `rows` rows."""
    if rows is None or plan.epochs is None:
        return plan.steps
    return min(filter(None, [plan.steps, plan.epochs * count_steps(rows, plan)]), default=0)


def cut(positions: range, size: int) -> Iterator[range]:
    return (positions[start : start + size] for start in range(0, len(positions), size))


def micro_batches(step: range, plan: Plan) -> list[range]:
    """A left-over single row joins the micro-batch before it, since BatchNorm would raise."""
    parts = list(cut(step, plan.micro_batch_size or plan.batch_size))
    if len(parts) > 1 and len(parts[-1]) == 1 < len(parts[-2]):
        parts[-2:] = [range(parts[-2].start, step.stop)]
    return parts


def deal(count: int, workers: int) -> tuple[range, ...]:
    """Contiguous runs for each rank. Lower ranks take the odd ones, and higher ranks may get none."""
    each, odd = divmod(count, workers)
    ends = accumulate((each + (rank < odd) for rank in range(workers)), initial=0)
    return tuple(range(start, stop) for start, stop in pairwise(ends))
