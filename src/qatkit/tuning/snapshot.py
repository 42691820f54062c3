"""A copy of everything that tuning changes in a model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qatkit.quantizers.quantizer import recheck_ranges
from qatkit.sharding import reshard


def named_tensors(model: nn.Module, *, parameters: bool = True) -> dict[str, Tensor]:
    reshard(model)
    return dict([*(model.named_parameters() if parameters else ()), *model.named_buffers()])


class Snapshot:
    """The values of a model's parameters and buffers. Restoring writes into the same tensors."""

    def __init__(self, model: nn.Module, values: dict[str, Tensor] | None = None, *, parameters: bool = True) -> None:
        """Copy the model's values, unless earlier ones are given."""
        if values is None:
            values = {name: t.detach().clone() for name, t in named_tensors(model, parameters=parameters).items()}
        self.model, self.values = model, values

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in named_tensors(self.model).items():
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
