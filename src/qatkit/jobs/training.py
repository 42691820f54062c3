"""Fine-tuning that Ctrl-C stops between two steps, with a checkpoint."""

import time

import torch
from torch import nn

from qatkit.collectives import max_over_ranks
from qatkit.errors import QuantizationError
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.dataset import Batches
from qatkit.jobs.ranks import Process
from qatkit.jobs.signals import StopSignals
from qatkit.tuning.finetuning import Finetuning
from qatkit.tuning.snapshot import named_tensors

_SAVE_EVERY = 600  # Seconds. This much is lost to a kill.


def train(
    model: nn.Module, batches: Batches, steps: int, checkpoint: Checkpoint, process: Process, stop: StopSignals
) -> None:
    """Leave the model in its best state, and that state in the checkpoint."""
    if checkpoint.state is not None:
        _check_fit(model, checkpoint)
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


def _check_fit(model: nn.Module, checkpoint: Checkpoint) -> None:
    stored = checkpoint.state or {}
    for name, tensor in named_tensors(model).items():
        if f"best/{name}" not in stored or stored[f"best/{name}"].shape != tensor.shape:
            raise QuantizationError(f"--resume: {checkpoint.path} is of another model, without this {name}; delete it")
