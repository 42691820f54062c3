"""Batch-norm statistics of the quantized model."""

import contextlib

import torch
from torch import nn

from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import swapped
from qatkit.support.collectives import average_over_ranks
from qatkit.support.torch_internals import BatchNorm
from qatkit.tuning.batches import batch_size, run_batch


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm) and module.running_mean is not None]


def batch_statistics(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Have the batch norms of a model in eval mode use each batch's statistics."""
    training = [(vars(norm), "training", True) for norm in batch_norms(engine.root)]
    return swapped([(vars(engine), "batch_norm_frozen", False), *training])


@torch.no_grad()
def reestimate(engine: Engine, batches: list[Inputs]) -> None:
    """Set the running statistics to their mean over ``batches``.

    A weight that changes its code moves a channel's statistics by a jump, which a moving average trails.
    """
    norms = batch_norms(engine.root)
    # A much shorter last batch would count as much as the others, and one of a single row has no variance.
    usable = [inputs for inputs in batches if norms and 2 * batch_size(inputs) > batch_size(batches[0])]
    for index, inputs in enumerate(usable):
        with batch_statistics(engine), swapped([(vars(norm), "momentum", 1 / (index + 1)) for norm in norms]):
            run_batch(engine.root, inputs, index)
    average_over_ranks([buffer for norm in norms for buffer in norm.buffers(False) if buffer.is_floating_point()])
