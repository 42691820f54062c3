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

from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.ranks import Process
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.support.collectives import is_distributed, max_over_ranks
from qatkit.tuning.training.on_disk import OnDisk
from qatkit.tuning.training.trainer import Trainer

_SAVE_EVERY = 600  # Seconds. This much is lost to a kill.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK")  # On Windows nothing can catch SIGTERM, and programs send Ctrl-Break.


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
        names = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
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


def train(trainer: Trainer, checkpoint: Checkpoint, process: Process, stop: StopSignals, scorer: Scorer) -> None:
    """Leave the model in its best state, and that state in the checkpoint."""
    saved_at = time.monotonic()

    def on_any_rank(*conditions: bool) -> list[int]:
        return max_over_ranks(torch.tensor(conditions, dtype=torch.int32, device=process.device)).tolist()

    def save(*, stopping: bool = False) -> None:
        process.on_first(lambda: checkpoint.write(trainer.state(), stopping=stopping))

    def between_steps() -> None:
        nonlocal saved_at
        stop.deferred = True
        stopping, is_due = on_any_rank(stop.requested, time.monotonic() > saved_at + _SAVE_EVERY)
        if stopping or is_due:
            save(stopping=bool(stopping))
            saved_at = time.monotonic()
        if stopping:
            raise KeyboardInterrupt

    def at_end() -> None:
        stop.deferred = True
        if trainer.is_worth_saving:
            save()
        if isinstance(trainer.candidate, OnDisk):
            scorer.after_tuning(trainer.candidate.best_weights())

    trainer.run(state=checkpoint.progress, between_steps=between_steps, at_end=at_end)
    if any(on_any_rank(stop.requested)):
        raise KeyboardInterrupt
    stop.deferred = False
