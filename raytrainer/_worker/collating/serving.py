"""What runs in the helper process."""

import io
import logging
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from raytrainer._core.tensorfile import bytes_of
from raytrainer._engine.batches import Collated
from raytrainer._engine.replica import Replica
from raytrainer._worker.collating import transfer
from raytrainer._worker.collating.errors import UnsuitableError
from raytrainer._worker.collating.inputs import Attribute, Inputs
from raytrainer._worker.collating.memory import LargeAllocations


class StepColumns(NamedTuple):
    """One worker's rows of a step."""

    step: int
    sizes: Sequence[int]
    """The rows in each of the step's micro-batches."""
    columns: dict[int, dict[str, np.ndarray]]
    """This worker's micro-batches, by their index in the step."""

    def collate(self, replica: Replica) -> Collated:
        return {
            index: replica.collate(columns, self.sizes[index], "collate", self.step, index)
            for index, columns in self.columns.items()
        }


class Server:
    """Answers each step's rows with the digests of all that `collate` has read, followed by the batches.

    As soon as `collate` does what must happen in the worker, it answers with the reason instead, and exits.
    """

    def __init__(
        self, replica: Replica, inputs: Inputs, inherited: LargeAllocations, connection: socket.socket
    ) -> None:
        self._replica, self._inputs, self._inherited, self._connection = (
            replica,
            inputs,
            inherited,
            connection,
        )
        self._digests: dict[Attribute, int] = {}

    def serve(self) -> None:
        self._replica.device = torch.device("cpu")  # Or its seeding would reach the GPU.
        self._inputs.watch(self._note_read)
        self._watch_output()
        try:
            answer = self._answer()
            self._inherited.release(except_for=self._inputs.extents)
            while True:
                transfer.send(self._connection, answer)
                answer = self._answer()
        except UnsuitableError as error:
            self._give_up(str(error))
        except BaseException as error:  # The worker will raise it again, in its own step.
            self._give_up(f"it raised {type(error).__name__}")

    def _answer(self) -> list[bytes | memoryview]:
        (request,) = transfer.receive(self._connection)
        collated = pickle.loads(bytes_of(request)).collate(self._replica)
        parts = transfer.encode(collated, self._inputs.classes, self._inputs.extents)
        if name := self._inputs.first_changed(list(self._digests.items())):
            raise UnsuitableError(f"it changes {name}")
        return [pickle.dumps(self._digests), *parts]

    def _note_read(self, attribute: Attribute) -> None:
        if attribute not in self._digests:
            self._digests[attribute] = 0  # Taking the digest may read the attribute again.
            try:
                self._digests[attribute] = self._inputs.digest(attribute)
            except UnsuitableError as error:
                self._give_up(str(error))

    def _watch_output(self) -> None:
        """The helper may collate rows that are never used, or that the worker collates too. So it leaves no trace."""
        give_up = self._give_up

        class Output(io.StringIO):
            def write(self, text: str) -> int:
                give_up("it prints")

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open":
                path, _, flags = arguments
                if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int) and path != os.devnull:
                    give_up("it writes a file")

        sys.stdout = sys.stderr = Output()
        warnings.showwarning = lambda *_, **__: give_up("it warns")
        logging.Logger.callHandlers = lambda *_: give_up("it logs")  # type: ignore[method-assign]
        sys.dont_write_bytecode = True
        sys.addaudithook(audit)

    def _give_up(self, reason: str) -> NoReturn:
        """It raises nothing, since `collate` might catch that and go on."""
        with suppress(OSError):
            transfer.send(self._connection, [pickle.dumps(reason)])
        os._exit(0)
