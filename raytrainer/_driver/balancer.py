"""Follows the workers' speeds: it reports the slow ones, and with `Cluster.balance` gives them less to do."""

import logging
from collections.abc import Mapping, Sequence

from raytrainer._driver.context import RunContext
from raytrainer._driver.reporter import SlowWorker
from raytrainer._driver.shares import StepWork
from raytrainer._driver.speeds import SpeedEstimate
from raytrainer._worker.snapshots import RankInfo

log = logging.getLogger(__name__)

_NEGLIGIBLE_SHARE_OF_A_STEP = 0.05
_LOCKSTEP = "Fully sharded workers run each layer together, so all go at the speed of the slowest."


class Balancer:
    """Shares change only between ranges of steps, since the loaders read ahead within one."""

    def __init__(self, context: RunContext, rows_in_epoch: int | None) -> None:
        plan, cluster = context.plan, context.cluster
        self._context, self._work = context, StepWork.of(plan, rows_in_epoch)
        self._in_lockstep = cluster.optimize == "fully_sharded"
        self._is_on = not self._in_lockstep and (plan.bitwise if cluster.balance is None else cluster.balance)
        if self._in_lockstep and cluster.balance:
            log.warning("Cluster.balance has no effect in this mode. %s", _LOCKSTEP)
        self._speeds: SpeedEstimate | None = None
        self._shares: tuple[int, ...] | None = None
        self._reported: set[str] = set()
        self.has_new_shares = False

    def shares_for_next_range(self) -> tuple[int, ...] | None:
        self.has_new_shares = False
        return self._shares

    def forget_group(self) -> None:
        self._speeds = self._shares = None

    def observe(self, ranks: Sequence[RankInfo], step_seconds: float) -> None:
        if len(ranks) < 2:
            return
        totals = [each.compute for each in ranks]
        if self._speeds is None:
            self._speeds = SpeedEstimate(totals)
        elif self._speeds.update(totals):
            seconds, negligible = self._speeds.seconds, _NEGLIGIBLE_SHARE_OF_A_STEP * step_seconds
            shares = self._work.shares(seconds, negligible)
            if self._is_on and shares != self._shares:
                self._shares, self.has_new_shares = shares, True
            self._report(ranks, self._work.slowdowns(seconds, negligible), self._advice(shares))

    def _report(self, ranks: Sequence[RankInfo], slowdowns: Mapping[int, float], advice: str) -> None:
        workers = [
            SlowWorker(rank, ranks[rank].name, ranks[rank].node, round(slowdown, 2))
            for rank, slowdown in sorted(slowdowns.items(), key=lambda item: -item[1])
            if ranks[rank].name not in self._reported
        ]
        self._reported.update(each.name for each in workers)
        for reporter in self._context.reporters if workers else ():
            reporter.slowed(self._context.state.progress.step, workers, advice)

    def _advice(self, better_shares: tuple[int, ...] | None) -> str:
        if self._in_lockstep:
            return f"{_LOCKSTEP} Use nodes of equal speed."
        if better_shares is None:
            return "A step has too few micro-batches for Cluster.balance to help. Use nodes of equal speed."
        if self._is_on:
            return "The faster workers now take more micro-batches."
        return "With Cluster(balance=True), the faster workers would take more micro-batches."
