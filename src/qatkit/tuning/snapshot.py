"""A copy of everything that tuning changes in a model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from qatkit.quantizers.quantizer import recheck_ranges
from qatkit.sharding import reshard


class Snapshot:
    """The values of a model's parameters and buffers. Restoring writes into the same tensors."""

    def __init__(self, model: nn.Module, *, parameters: bool = True) -> None:
        self.model = model
        reshard(model)
        tensors = [*(model.named_parameters() if parameters else ()), *model.named_buffers()]
        self.values = {name: tensor.detach().clone() for name, tensor in tensors}

    @torch.no_grad()
    def restore(self) -> None:
        reshard(self.model)
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name in self.values and tensor.shape == self.values[name].shape:
                tensor.copy_(self.values[name])
        recheck_ranges(self.model)


@contextlib.contextmanager
def undone_on_failure(model: nn.Module) -> Iterator[Snapshot]:
    before = Snapshot(model)
    try:
        yield before
    except BaseException:
        before.restore()
        raise
