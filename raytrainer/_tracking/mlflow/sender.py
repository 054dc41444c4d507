"""A queue of calls to MLflow, with a thread that makes them and retries those that fail."""

import threading
import time
from collections.abc import Callable, Hashable

from raytrainer._tracking.mlflow.run import MlflowRun

Call = Callable[[MlflowRun], None]

_BATCH_SECONDS, _MAX_RETRY_SECONDS = 2.0, 15.0
_MAX_REFUSALS = 3


class Sender:
    """Sends one kind of data to MLflow on its own thread, so that a hung call blocks no other kind.

    A call that fails moves to the back of the queue. The next call gets a new `MlflowRun`, which reads back
    what MLflow has received.
    """

    def __init__(
        self, what: str, connect: Callable[[], MlflowRun], on_failure: Callable[["Sender"], None]
    ) -> None:
        self.what = what
        self.error: Exception | None = None
        """The last failure. It is forgotten once every call in the queue has succeeded."""
        self.failures_while_behind = 0
        """Failures since every call in the queue last succeeded."""
        self._refusals = 0
        """Failures since the last progress during which the server was reachable."""
        self._connect, self._on_failure = connect, on_failure
        self._run: MlflowRun | None = None
        self._calls: dict[Hashable, Call] = {}
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._active_at = time.monotonic()
        self._hurried = self.stopped = False

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def submit(self, key: Hashable, call: Call) -> None:
        """Queue a call. It replaces any waiting call that has the same key."""
        with self._lock:
            if not self._calls:
                self._active_at = time.monotonic()
            # Each submission is a new object, so that the thread can tell it from the one that it is making.
            self._calls[key] = lambda run: call(run)
        if self._hurried:
            self._wake.set()

    def start(self) -> None:
        """Start the thread, unless it is already running or has nothing to send."""
        if self._thread is None and self._calls:
            self._thread = threading.Thread(target=self._work, name="raytrainer-mlflow", daemon=True)
            self._thread.start()

    def note_progress(self) -> None:
        """Reset the timeout. A long call does this after each part of its work."""
        self._active_at, self._refusals = time.monotonic(), 0

    def hurry(self) -> None:
        """Send without delay, since the run has ended. A call that was always rejected gets one more try."""
        self._active_at, self._hurried = time.monotonic(), True
        self._refusals = min(self._refusals, _MAX_REFUSALS - 1)
        self._wake.set()

    def is_worth_waiting_for(self, patience: float, upload_seconds: float = 0.0) -> bool:
        """Return False once all is sent, the server keeps rejecting, or `patience` seconds pass idly."""
        allowed = patience + (upload_seconds if self._run else 0.0)
        in_time = time.monotonic() - self._active_at < allowed
        return self.busy and not self.stopped and self._refusals < _MAX_REFUSALS and in_time

    def stop(self) -> None:
        self.stopped = True
        self._wake.set()

    def _work(self) -> None:
        while not self.stopped:
            self._wake.clear()
            was_hurried = self._hurried
            try:
                self._send_queued()
            except Exception as error:
                self.error, self.failures_while_behind = error, self.failures_while_behind + 1
                if not self.stopped:
                    self._on_failure(self)
                # A try that began before the run's end may have missed its last calls, so it isn't the last try.
                self._refusals += self._run is not None and was_hurried == self._hurried
                self._run = None
            delay = _BATCH_SECONDS * (1 if self._hurried else max(1, self.failures_while_behind))
            self._wake.wait(min(delay, _MAX_RETRY_SECONDS))

    def _send_queued(self) -> None:
        with self._lock:
            keys = list(self._calls)
        for key in keys:
            if self._run is None:
                self._run, self._active_at = self._connect(), time.monotonic()
            if self.stopped:
                return
            with self._lock:
                call = self._calls[key]
                # Move the call to the back. Replacing the dict in one step means that it never looks empty.
                self._calls = {k: each for k, each in self._calls.items() if k != key} | {key: call}
            call(self._run)
            self.note_progress()
            with self._lock:
                if self._calls[key] is call:
                    del self._calls[key]
        self.error, self.failures_while_behind = None, 0
