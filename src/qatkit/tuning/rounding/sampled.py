"""GPTQ for a layer whose input Hessian comes from a sample of its rows.

With the rows of both the float and the quantized model, the weights can also make up for the errors of earlier layers.
The Hessian has the square of the inputs as its size. So a very wide layer is rounded span by span, and each span makes
up for what the earlier ones left.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from qatkit.formats.types import NumberType
from qatkit.quantizers.gptq import GRADIENT_DAMPING, OUTPUT_DAMPING, FixedGrid, factorize, gptq, sample_damping
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.layers import InputRows, Layer

_EVEN_SHARE = 0.5  # Of an input Hessian, in which all rows count alike. The noisy gradients set only the rest.


class SampledGptq:
    """Rounds one layer, or any chunk of its outputs. Weights and grids are ``[groups, outputs, inputs]``."""

    def __init__(self, layer: Layer, number: NumberType, rows: InputRows, hessian: Hessian | None) -> None:
        """With a ``hessian`` from gradients, which is overwritten, errors are also made up for across the outputs."""
        self._number, self._width = number, layer.span
        self._outputs = (
            None if hessian is None or hessian.outputs is None else factorize(hessian.outputs, OUTPUT_DAMPING)
        )
        # The chunks of a tall layer share one factorization.
        self._span = functools.lru_cache(1)(
            lambda start: _Span(InputRows(*(side[..., start : start + layer.span] for side in rows)), hessian)
        )

    def __call__(self, weight: Tensor, grid: FixedGrid) -> Tensor:
        """Return the codes."""
        found, left = list[Tensor](), None
        for start in range(0, weight.shape[2], self._width):
            span, own = self._span(start), (..., slice(start, start + self._width))
            its_grid = FixedGrid(*(part[own] for part in grid))
            found.append(self._codes(span.compensated(weight[own], left), its_grid, span, across_outputs=True))
            if start + self._width < weight.shape[2]:
                errors = span.rows.errors(found[-1] * its_grid.step, weight[own])
                left = -errors if left is None else left.sub_(errors)
        return torch.cat(found, 2)

    def cost(self, weight: Tensor, grid: FixedGrid) -> Tensor:
        """Return the error that each output of a layer of one span is left with, if it is rounded by itself."""
        span = self._span(0)
        return span.inputs.cost(self._codes(weight, grid, span, across_outputs=False) * grid.step - weight)

    def _codes(self, weight: Tensor, grid: FixedGrid, span: "_Span", *, across_outputs: bool) -> Tensor:
        grid, outputs = FixedGrid(*(part.flatten(0, 1) for part in grid)), self._outputs if across_outputs else None
        return gptq(weight.flatten(0, 1), self._number, grid, span.inputs, outputs)[0].reshape(weight.shape)


class _Span:
    """What GPTQ needs to know of some neighbouring inputs.

    Attributes:
        inputs: their factorized Hessian, which is XᵀX for the quantized rows X.
    """

    def __init__(self, rows: InputRows, hessian: Hessian | None) -> None:
        groups, count, width = rows.exact.shape
        self.rows, damping = rows, sample_damping(count, width)
        # The rows are divided by this, so that their squares stay finite.
        self._peak = torch.linalg.vector_norm(rows.quantized, torch.inf, (1, 2), keepdim=True).clamp_min(1e-30)
        gram = rows.exact.new_zeros(groups, width, width)
        for part in rows.quantized.tensor_split(4, 1):
            part = part / self._peak
            gram.baddbmm_(part.mT, part)
        if hessian is not None and hessian.inputs is not None:
            gram.lerp_(hessian.inputs.div_(hessian.inputs.trace()).mul_(gram[0].trace()), 1 - _EVEN_SHARE)
            damping = GRADIENT_DAMPING
        self.inputs = factorize(gram, damping)

    def compensated(self, weight: Tensor, left: Tensor | None) -> Tensor:
        """Return the weight that best undoes the errors in the inputs, and those ``left`` in the outputs.

        Most of those errors are noise that a regression would merely memorize, so the change is shrunk to the share on
        which the two halves of the data agree.
        """
        if left is None and self.rows.quantized.equal(self.rows.exact):
            return weight
        pulls = weight.new_zeros(2, *weight.mT.shape)
        if left is None and weight.shape[1] >= weight.shape[2]:
            for quarter, cross in enumerate(self._crosses):
                pulls[quarter // 2] += cross @ weight.mT
        else:
            for quarter, (ours, noise) in enumerate(self._quarters()):
                errors = noise @ weight.mT
                errors += 0 if left is None else left.tensor_split(4, 1)[quarter] / self._peak
                pulls[quarter // 2] += ours.mT @ errors
        first, second = map(self.inputs.whiten, pulls)
        shared = 4 * (first * second).sum() / first.add_(second).square().sum().clamp_min(1e-30)
        return weight + self.inputs.solve(first).mul_(shared.clamp(0, 1)).mT

    def _quarters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield X and its errors, a quarter of the rows at a time."""
        for ours, exact in zip(*(side.tensor_split(4, 1) for side in self.rows), strict=True):
            yield ours / self._peak, (exact - ours).div_(self._peak)

    @functools.cached_property
    def _crosses(self) -> list[Tensor]:
        return [ours.mT @ noise for ours, noise in self._quarters()]
