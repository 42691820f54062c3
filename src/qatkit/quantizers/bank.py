"""The state of many activation quantizers in a few flat buffers, of which each one's own buffers are views."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from qatkit.kernels.dispatch import has_memory
from qatkit.quantizers.quantizer import Quantizer, Range, empty_statistics


def _settings(quantizer: Quantizer) -> tuple[Any, ...]:
    return quantizer.format, quantizer.frozen, quantizer.qmin, quantizer.qmax


class Bank:
    """Activation quantizers that have the same format and device, so that one kernel can update them all.

    Attributes:
        kept: their buffers, stacked with a row for each quantizer.
        seen: their statistics of the current step, likewise.
        nothing: the row that ``seen`` is reset to after a step.
    """

    @torch.inference_mode(False)
    def __init__(self, quantizers: list[Quantizer]) -> None:
        self.quantizers = quantizers
        parts = zip(*((*q.range(), q.statistics()) for q in quantizers), strict=True)
        *kept, self.seen = (_joined(tensors) for tensors in parts)
        self.kept, self.nothing = Range(*kept), empty_statistics(self.seen.device)
        self._fingerprint = self._current_fingerprint()

    def _current_fingerprint(self) -> list[Any]:
        return [(quantizer.addresses(), _settings(quantizer)) for quantizer in self.quantizers]

    def is_current(self) -> bool:
        """Whether no buffer has been moved or replaced, and no setting changed, since the bank was made."""
        return self._current_fingerprint() == self._fingerprint


def _joined(tensors: Sequence[Any]) -> Any:
    if tensors[0] is None:
        return None
    flat = torch.stack([tensor.detach() for tensor in tensors])
    memory, size = flat.untyped_storage(), flat[0].nbytes
    for index, tensor in enumerate(tensors):
        # The tensor stays the object that DDP and averages of the model may hold. It gets a storage of its own on that
        # memory, since safetensors refuses tensors that share one.
        own = memory[index * size : (index + 1) * size]
        tensor.data = flat.new_empty(0).set_(own).view(tensor.shape) if has_memory(flat) else flat[index]
    return flat


def banks_of(quantizers: Sequence[Quantizer]) -> list[Bank]:
    alike: dict[tuple[Any, ...], list[Quantizer]] = defaultdict(list)
    for quantizer in quantizers:
        alike[*_settings(quantizer), quantizer.range().ends.device].append(quantizer)
    return list(map(Bank, alike.values()))
