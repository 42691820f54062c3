"""Fine-tuning that Ctrl-C stops between two steps, with a checkpoint."""

import _thread
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qatkit.collectives import is_distributed, max_over_ranks
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.dataset import Batches
from qatkit.jobs.ranks import Process
from qatkit.snapshots import named_tensors
from qatkit.tuning.finetuning import Finetuning

_SAVE_EVERY = 600  # Seconds. This much is lost to a kill.


class StopSignals:
    """Turns Ctrl-C and SIGTERM into ``KeyboardInterrupt``.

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


def train(
    model: nn.Module, batches: Batches, steps: int, checkpoint: Checkpoint, process: Process, stop: StopSignals
) -> None:
    """Leave the model in its best state, and that state in the checkpoint."""
    checkpoint.require_tensors(named_tensors(model))
    run, saved_at = Finetuning(model, batches, steps=steps), time.monotonic()

    def is_asked_to_stop() -> bool:
        return bool(max_over_ranks(torch.tensor(int(stop.requested), device=process.device)))

    def save() -> None:
        if process.rank == 0:
            checkpoint.write(run.state())

    def between_steps() -> None:
        nonlocal saved_at
        stop.deferred, stopping = True, is_asked_to_stop()
        if stopping or time.monotonic() > saved_at + _SAVE_EVERY:
            save()
            saved_at = time.monotonic()
        if stopping:
            raise KeyboardInterrupt

    run.run(state=checkpoint.state, between_steps=between_steps)
    stop.deferred = True
    save()
    if is_asked_to_stop():
        raise KeyboardInterrupt
    stop.deferred = False
