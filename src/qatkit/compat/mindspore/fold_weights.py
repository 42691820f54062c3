"""Batch-norm folding, second part: scaling a weight by gamma over the running standard deviation."""

from dataclasses import dataclass, field

from torch import Tensor

from qatkit import kernels
from qatkit.compat.mindspore.arithmetic import differentiable, like, shaped, total, with_zero_gradients
from qatkit.compat.mindspore.operator import Operator


def _scaled(x: Tensor, k: Tensor, std: Tensor, groups: tuple[int, ...]) -> Tensor:
    k, std = shaped(x, groups, k, std)
    return kernels.narrow(kernels.widen(x) * k / std, x.dtype)


def _gradients(
    g: Tensor, x: Tensor, k: Tensor, std: Tensor, groups: tuple[int, ...], reduce: bool = True
) -> tuple[Tensor, Tensor]:
    products = kernels.widen(g) * kernels.widen(x)
    (divisor,) = shaped(x, groups, std)
    dk = like(total(products, groups) / divisor, k) if reduce else (products / divisor).to(x.dtype)
    return _scaled(g, k, std, groups).to(x.dtype), dk


WeightCorrection = differentiable(_scaled, _gradients)
"""``x·k/std``, with gradients for x and k."""


@dataclass(eq=False)
class CorrectionMul(Operator):
    """``(x, k, σr) → x·k/σr``. To fold a batch norm, k is its gamma."""

    channel_axis: int = 0

    def __call__(self, x: Tensor, k: Tensor, running_std: Tensor) -> Tensor:
        groups = self._groups(x, k=k, running_std=running_std)
        return with_zero_gradients(WeightCorrection.apply(x, k, running_std.detach(), groups), running_std)


@dataclass(eq=False)
class CorrectionMulGrad(Operator):
    """``(g, x, k, σr) → (dx, dk)``. With ``reduce=False`` dk is left unsummed, for ``CorrectionMulGradReduce``."""

    channel_axis: int = 0
    reduce: bool = field(default=True, kw_only=True)

    def __call__(self, g: Tensor, x: Tensor, k: Tensor, running_std: Tensor) -> tuple[Tensor, Tensor]:
        groups = self._groups(x, k=k, running_std=running_std)
        self._expect(x, x.shape, g=g)
        return _gradients(g, x, k, running_std, groups, self.reduce)


@dataclass(eq=False)
class CorrectionMulGradReduce(Operator):
    """``(mul_dx) → dk``, the sum of each slice along ``channel_axis``."""

    channel_axis: int = 0

    def __call__(self, mul_dx: Tensor) -> Tensor:
        groups = self._groups(mul_dx, "mul_dx")
        return total(mul_dx, groups).flatten().to(mul_dx.dtype, copy=True)
