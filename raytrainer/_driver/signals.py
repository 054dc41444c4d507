"""Ctrl-C, SIGTERM and SIGHUP: the first asks for a clean stop, and a second Ctrl-C ends the run at once."""

import logging
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from queue import SimpleQueue
from types import FrameType

from raytrainer._core.background import in_background

log = logging.getLogger(__name__)


class StopNow(BaseException):
    """A signal came while there was nothing to save."""


class Signals:
    def __init__(self) -> None:
        self.received: str | None = None
        self.deferred = False
        """Whether a signal waits for the run to save. Until there is work to save, it raises `StopNow`."""
        self._to_announce = SimpleQueue[str | None]()  # A signal handler may use a queue, but must not log.

    @contextmanager
    def handled(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in _stop_signals()}
        announced = in_background(self._announce)
        self.install()
        try:
            yield
        finally:
            for number, handler in before.items() if _on_main_thread() else ():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._to_announce.put(None)
            wait([announced], timeout=1)

    @contextmanager
    def unmasking(self) -> Iterator[None]:
        """Raise `StopNow` again where a wait inside Ray has turned it into an error of Ray's."""
        try:
            yield
        except Exception:
            if self.received and not self.deferred:
                raise StopNow from None
            raise

    def install(self) -> None:
        """Call it again after `ray.init()`, which replaces the SIGTERM handler."""
        for number in _stop_signals() if _on_main_thread() else ():
            signal.signal(number, self._handle)

    def receive(self, what: str) -> None:
        if self.received is None:
            self.received = what
            if not self.deferred:
                raise StopNow
            self._to_announce.put(what)

    def _announce(self) -> None:
        """Log the signal at once, since the driver may be busy with a validation, a save or a frozen worker."""
        if what := self._to_announce.get():
            impatient = " Another ends the run at once." if what == "SIGINT" else ""
            log.warning("Got %s: stopping, and saving any new steps first.%s", what, impatient)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:  # A repeated SIGTERM is normal, so only Ctrl-C counts.
            raise KeyboardInterrupt
        self.receive(signal.Signals(number).name)


def _stop_signals() -> list[signal.Signals]:
    """`nohup` ignores SIGHUP, and the run must then outlive its terminal."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
