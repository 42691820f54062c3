"""Noticing an optimizer that was made before ``prepare``, and so does not know the learned steps."""

from collections.abc import Iterable

from torch import nn

from qatkit.quantizers.quantizer import Quantizer
from qatkit.support.errors import warn
from qatkit.support.torch_internals import version

_LOOKS = (1, 4, 16, 64, 256, 1024)  # With gradient accumulation, the first update can be many steps away.


class OptimizerWatch:
    """Compares the parameters' version counters at a few steps, which reads nothing back from a device."""

    def __init__(self) -> None:
        self._steps, self._versions, self._settled = 0, dict[int, int](), False

    def step(self, model: nn.Module, quantizers: Iterable[Quantizer]) -> None:
        self._steps += 1
        if self._settled or self._steps not in _LOOKS:
            return
        before, self._versions = self._versions, {id(p): version(p) for p in model.parameters() if not p.is_inference()}
        moved = {key for key, now in self._versions.items() if before.get(key, now) != now}
        learned = [q.learned for q in quantizers if q.learned is not None and q.learned.grad is not None]
        self._settled = bool(moved)
        if moved and learned and all(id(p) in before and id(p) not in moved for p in learned):
            warn(
                "the learned steps get gradients, but no optimizer moves them; make the optimizer after "
                "qatkit.prepare, or set frozen = True on their quantizers"
            )
