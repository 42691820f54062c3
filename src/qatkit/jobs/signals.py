"""Ctrl-C and SIGTERM, which stop a run at once or, while it trains, after the step."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from qatkit.collectives import is_distributed


class StopSignals:
    """Turns both signals into ``KeyboardInterrupt``.

    Attributes:
        deferred: whether a signal only sets ``requested``. A second one still stops a single process at once.
    """

    def __init__(self) -> None:
        self.deferred = self.requested = False

    def _handle(self, *_: Any) -> None:
        if not self.deferred or (self.requested and not is_distributed()):
            raise KeyboardInterrupt
        self.requested = True

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers, hook = {number: signal.signal(number, self._handle) for number in numbers}, sys.unraisablehook

        def send_again(lost: Any) -> None:
            """Python drops an exception that strikes in a finalizer."""
            if lost.exc_type is KeyboardInterrupt:
                threading.Timer(0.05, _thread.interrupt_main).start()
            else:
                hook(lost)

        sys.unraisablehook = send_again
        try:
            yield
        finally:
            sys.unraisablehook = hook
            for number, handler in handlers.items():
                signal.signal(number, handler)
