"""Batch-norm statistics of the quantized model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.support.collectives import average_over_ranks
from qatkit.support.torch_internals import BatchNorm
from qatkit.tuning.batches import batch_size, run_batch


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm) and module.running_mean is not None]


@contextlib.contextmanager
def batch_statistics(engine: Engine) -> Iterator[None]:
    """Have the batch norms of a model in eval mode use each batch's statistics."""
    norms, frozen = batch_norms(engine.root), engine.batch_norm_frozen
    try:
        engine.batch_norm_frozen = False
        for norm in norms:
            norm.training = True
        yield
    finally:
        engine.batch_norm_frozen = frozen
        for norm in norms:
            norm.training = False


@torch.no_grad()
def reestimate(engine: Engine, batches: list[Inputs]) -> None:
    """Set the running statistics to their mean over ``batches``.

    A weight that changes its code moves a channel's statistics by a jump, which a moving average trails.
    """
    norms = batch_norms(engine.root)
    momenta = [norm.momentum for norm in norms]
    # A much shorter last batch would count as much as the others, and one of a single row has no variance.
    usable = [inputs for inputs in batches if norms and 2 * batch_size(inputs) > batch_size(batches[0])]
    try:
        with batch_statistics(engine):
            for index, inputs in enumerate(usable):
                for norm in norms:
                    norm.momentum = 1 / (index + 1)
                run_batch(engine.root, inputs, index)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
    average_over_ranks([buffer for norm in norms for buffer in norm.buffers(False) if buffer.is_floating_point()])
