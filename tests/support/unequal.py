"""Workers of unequal speed, on simulated clocks. So nothing sleeps, and no result depends on the machine's load."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

from raytrainer._comm.group import Group
from raytrainer._core import compute_timer

this_worker = SimpleNamespace(slowdown=1, seconds=0.0, micro_batches=0, spend=None)
_AWAITING_PEERS = Group.awaiting_peers


def timed(task_class):
    class Timed(task_class):
        def compute_loss(self, batch):
            if self.training:
                _compute()
            return super().compute_loss(batch)

    return Timed


class UnequalWorkers:
    """A micro-batch takes 1 s times the worker's slowdown, and the quicker a worker is, the longer it waits.

    The time passes on the host's clock, or else wherever `spend` puts it.
    """

    def __init__(self, pool, spend=None):
        self._pool, self._spend = pool, spend

    def __enter__(self):
        spend = self._spend
        self._ask_all(lambda _: _install(spend))
        return self

    def __exit__(self, *_):
        self._ask_all(_uninstall)

    def slow_down(self, *slowdowns):
        self._pool.ask({n: lambda _, by=by: _set_slowdown(by) for n, by in enumerate(slowdowns)})

    def take_counts(self):
        """The micro-batches that each process has run since the last call."""
        return self._ask_all(_take_count)

    def _ask_all(self, request):
        return self._pool.ask(dict.fromkeys(range(self._pool.size), request))


def _compute():
    this_worker.micro_batches += 1
    if this_worker.spend:
        this_worker.spend(this_worker.slowdown)


def _spend_on_host(seconds):
    this_worker.seconds += seconds


@contextmanager
def _awaiting_peers(group):
    with _AWAITING_PEERS(group):
        yield
        this_worker.spend(10 / this_worker.slowdown)


def _install(spend):
    vars(this_worker).update(slowdown=1, micro_batches=0, spend=spend or _spend_on_host)
    compute_timer.time = SimpleNamespace(perf_counter=lambda: this_worker.seconds)
    Group.awaiting_peers = _awaiting_peers


def _uninstall(_):
    compute_timer.time, Group.awaiting_peers = time, _AWAITING_PEERS


def _set_slowdown(slowdown):
    this_worker.slowdown = slowdown


def _take_count(_):
    count, this_worker.micro_batches = this_worker.micro_batches, 0
    return count
