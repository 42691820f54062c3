"""Fine-tuning that Ctrl-C stops between two steps, with a checkpoint."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qatkit.cli.checkpoint import Checkpoint
from qatkit.cli.dataset import Batches
from qatkit.cli.ranks import Place
from qatkit.collectives import max_over_ranks
from qatkit.errors import QuantizationError
from qatkit.tuning.finetuning import Finetuning
from qatkit.tuning.snapshot import Snapshot

_SAVE_EVERY = 600  # Seconds. This much is lost to a kill.


class _Stop:
    """Once ``deferred``, takes Ctrl-C or SIGTERM as a request. A second one stops a single process at once."""

    def __init__(self, place: Place) -> None:
        self.place, self.deferred, self.requested = place, False, False

    def _handle(self, *_: Any) -> None:
        if not self.deferred or (self.requested and self.place.ranks == 1):
            raise KeyboardInterrupt
        self.requested = True

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_any_rank(self) -> bool:
        return bool(max_over_ranks(torch.tensor(int(self.requested), device=self.place.device)))


def train(model: nn.Module, batches: Batches, steps: int, checkpoint: Checkpoint, place: Place) -> None:
    """Leave the model in its best state, and that state in the checkpoint."""
    if checkpoint.state is not None:
        _check_fit(model, checkpoint)
    run, stop, saved_at = Finetuning(model, batches, steps=steps), _Stop(place), time.monotonic()

    def save() -> None:
        if place.rank == 0:
            checkpoint.write(run.state())

    def between_steps() -> None:
        nonlocal saved_at
        stop.deferred, stopping = True, stop.on_any_rank()
        if stopping or time.monotonic() > saved_at + _SAVE_EVERY:
            save()
            saved_at = time.monotonic()
        if stopping:
            raise KeyboardInterrupt

    with stop.listening():
        run.run(state=checkpoint.state, between_steps=between_steps)
        save()
        if stop.on_any_rank():
            raise KeyboardInterrupt


def _check_fit(model: nn.Module, checkpoint: Checkpoint) -> None:
    stored = checkpoint.state or {}
    for name, tensor in Snapshot(model).values.items():
        if f"best/{name}" not in stored or stored[f"best/{name}"].shape != tensor.shape:
            raise QuantizationError(f"--resume: {checkpoint.path} is of another model, without this {name}; delete it")
