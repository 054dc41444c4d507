"""Gives each step its batches: from the helper where that is faster and gives the same, and otherwise in line."""

import copy
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from raytrainer._engine.batches import Collated
from raytrainer._engine.replica import Replica
from raytrainer._engine.task import overrides
from raytrainer._worker.collating.costs import Costs
from raytrainer._worker.collating.errors import HelperLostError, UnsuitableError
from raytrainer._worker.collating.forking import CAN_FORK
from raytrainer._worker.collating.helper import Helper, Request
from raytrainer._worker.collating.inputs import digest_of_batches
from raytrainer._worker.collating.serving import StepColumns

log = logging.getLogger(__name__)

# A fork can inherit a lock that another thread held, and then never answers.
_MIN_TIMEOUT_SECONDS = 10.0
_TIMEOUT_IN_SLOWEST_STEPS = 10


class Collator:
    """It lasts as long as its replica, and so does a helper that works. A new range of steps starts nothing."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._costs = replica, Costs()
        self._helper: Helper | None = None
        self._taken = 0
        if not CAN_FORK or not any(
            overrides(type(replica.task), hook) for hook in ("collate", "loss_weight")
        ):
            self._costs.never_again()

    def each_step(
        self, steps: Generator[StepColumns, None, None]
    ) -> Generator[Callable[[], Collated], None, None]:
        """For each step, wait for its rows, and yield a function that gives its batches.

        Closing this drops what was collated ahead, and closes `steps`.
        """
        read = partial(next, steps, None)
        upcoming: Request | None = None
        try:
            while rows := upcoming.rows.result() if upcoming else read():
                request, upcoming = upcoming, self._helper.request(read) if self._helper else None
                yield partial(self._collate, rows, request)
        finally:
            if upcoming:  # Another thread may still be waiting for those rows.
                upcoming.rows.add_done_callback(lambda _: steps.close())
            else:
                steps.close()

    def close(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.close()

    def _collate(self, rows: StepColumns, request: Request | None) -> Collated:
        if not rows.columns:
            return {}
        if self._helper:
            if request and request.helper is self._helper:
                return self._take(rows, request)
            return rows.collate(self._replica)
        if self._costs.wants_helper(began := perf_counter()):
            return self._collate_and_start(rows)
        collated = rows.collate(self._replica)
        self._costs.note_in_line((now := perf_counter()) - began, now)
        return collated

    def _collate_and_start(self, rows: StepColumns) -> Collated:
        """The new helper repeats this step. A `collate` with a hidden state, or with its own seeds, then differs."""
        untouched = copy.deepcopy(rows)  # `collate` may change its argument.
        collated, began = rows.collate(self._replica), perf_counter()
        self._replica.wait_for_weights()  # A fork would never receive them.
        with self._stopping_on_failure():
            self._helper, self._taken = Helper(self._replica), 0
            repeated = self._helper.batches(self._helper.request(lambda: untouched), self._timeout)
            self._costs.note_start(perf_counter() - began)
            if digest_of_batches(repeated) != digest_of_batches(collated):
                self._costs.never_again()
                raise UnsuitableError("the same rows and seeds gave another batch")
            log.info("collate is slow, so it now runs a step ahead in a helper process.")
        return collated

    def _take(self, rows: StepColumns, request: Request) -> Collated:
        began, ahead = perf_counter(), None
        with self._stopping_on_failure():
            ahead = request.helper.batches(request, self._timeout)
            if not self._costs.pays_off(perf_counter() - began):
                raise UnsuitableError("a helper process was no faster")
        if ahead is None:
            return rows.collate(self._replica)
        self._taken += 1
        return self._checked(rows, ahead) if self._taken.bit_count() == 1 else ahead

    def _checked(self, rows: StepColumns, ahead: Collated) -> Collated:
        """The digests can't see everything, such as a library's own state or a file that the run rewrites."""
        collated = rows.collate(self._replica)
        with self._stopping_on_failure():
            if digest_of_batches(ahead) != digest_of_batches(collated):
                log.warning(
                    "In step %d, collate gave another batch a step ahead than in the step itself, and earlier steps "
                    "may have had such batches. It now runs in line. Let it depend only on its rows and the task.",
                    rows.step + 1,
                )
                self._costs.never_again()
                self.close()
        return collated

    @property
    def _timeout(self) -> float:
        return max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_IN_SLOWEST_STEPS * self._costs.slowest)

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (UnsuitableError, HelperLostError) as error:
            if isinstance(error, HelperLostError):
                log.warning(
                    "The helper process that runs collate ahead %s. The worker collates by itself.", error
                )
            else:
                log.info("collate runs in line, because %s.", error)
            self.close()
            self._costs.note_stop()
