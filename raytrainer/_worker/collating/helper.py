"""The worker's end of its helper process."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import torch

from raytrainer._core.tensorfile import bytes_of
from raytrainer._data.threads import run_on_reused_thread
from raytrainer._engine.batches import Collated
from raytrainer._engine.replica import Replica
from raytrainer._worker.collating import transfer
from raytrainer._worker.collating.errors import HelperLostError, UnsuitableError
from raytrainer._worker.collating.forking import ForkedProcess
from raytrainer._worker.collating.inputs import Inputs
from raytrainer._worker.collating.memory import LargeAllocations
from raytrainer._worker.collating.serving import Server, StepColumns

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Request:
    helper: "Helper"
    rows: Future[StepColumns | None] = field(default_factory=Future)
    """None if the range has no further step."""
    answer: Future[list[torch.Tensor]] = field(default_factory=Future)


class Helper:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._inputs, self._lock = replica, Inputs(replica.task), threading.Lock()
        self._refusal: list[torch.Tensor] | None = None
        inherited = LargeAllocations()
        try:
            self._process = ForkedProcess(lambda end: Server(replica, self._inputs, inherited, end).serve())
        except OSError as error:
            raise HelperLostError(f"could not start ({error})") from None

    def request(self, read: Callable[[], StepColumns | None]) -> Request:
        """Read a step's rows and have them collated, all on another thread."""
        request = Request(self)

        def run() -> None:
            try:
                request.rows.set_result(rows := read())
            except BaseException as error:  # The step that needs those rows will raise it.
                request.rows.set_exception(error)
                return
            try:
                if rows and rows.columns:
                    request.answer.set_result(self._exchange(rows))
            except Exception as error:
                request.answer.set_exception(error)

        run_on_reused_thread(run)
        return request

    def batches(self, request: Request, timeout: float) -> Collated:
        """Wait for the batches. It raises unless they were made from the task as it is now."""
        header, *parts = self._await(request.answer, timeout)
        if isinstance(digests := pickle.loads(bytes_of(header)), str):
            raise UnsuitableError(digests)
        if name := self._inputs.first_changed(digests.items()):
            raise UnsuitableError(f"it uses {name}, which has changed")
        return transfer.decode(parts, self._inputs.classes)

    def close(self) -> None:
        self._process.kill()
        with self._lock:
            self._process.connection.close()

    def _exchange(self, rows: StepColumns) -> list[torch.Tensor]:
        with self._lock:
            if self._refusal:  # The helper has exited after it, and its request may have been dropped.
                return self._refusal
            transfer.send(self._process.connection, [pickle.dumps(rows, pickle.HIGHEST_PROTOCOL)])
            answer = transfer.receive(self._process.connection)
            if len(answer) == 1:
                self._refusal = answer
            return answer

    def _await(self, answer: Future[list[torch.Tensor]], timeout: float) -> list[torch.Tensor]:
        # It counts polls, not the clock's seconds, which also pass while the whole job is suspended.
        for _ in range(round(timeout / _POLL_SECONDS)):
            if wait([answer], _POLL_SECONDS).done:
                if error := answer.exception():
                    raise HelperLostError(
                        "has died" if isinstance(error, OSError | EOFError) else f"failed: {error}"
                    )
                return answer.result()
            self._replica.group.check_open()
            # This wait has an end, so the driver must not take it for a hang.
            self._replica.stopwatch.lap("data")
        raise HelperLostError(f"gave no answer in {timeout:.0f} s")
