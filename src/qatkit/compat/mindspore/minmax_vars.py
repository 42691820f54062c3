"""TensorFlow's fake quantization, in which the ends of the range have gradients."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_ordered, check_tensor
from qatkit.compat.mindspore.arithmetic import differentiable, like, needs_gradient, run_backward
from qatkit.compat.mindspore.minmax import range_grid
from qatkit.compat.mindspore.operator import Check, Operator
from qatkit.kernels import Grid
from qatkit.support.checks import check_integer

_Settings = tuple[tuple[int, ...], int, bool]  # The shape in which the range broadcasts, num_bits and narrow_range.


@dataclass(eq=False)
class _Vars(Operator):
    _checks: ClassVar[dict[str, Check]] = {"num_bits": partial(check_integer, low=2, high=16)}
    _per_channel: ClassVar[bool] = False
    num_bits: int = 8
    narrow_range: bool = False

    def _check(self, x: Tensor, low: Tensor, high: Tensor) -> _Settings:
        """Check the inputs, and return the rest of the grid's arguments."""
        groups = self._groups(x)
        check_tensor(self.name, "min", low)
        if self._per_channel:
            groups = (x.shape[-1],)
        elif low.shape != (1,) and low.shape == (x.numel(),):
            groups = tuple(x.shape)
        self._expect(x, (math.prod(groups),), min=low, max=high)
        check_ordered(self.name, "min", low, "max", high)
        return groups, self.num_bits, self.narrow_range


def _grid(x: Tensor, low: Tensor, high: Tensor, settings: _Settings) -> Grid:
    groups, bits, narrow_range = settings
    grid = range_grid(x, groups, low, high, bits, narrow_range)
    assert grid.bounds is not None
    # A range of (0, 0) counts as not set yet, and stops no gradient.
    unset = ((low == 0) & (high == 0)).reshape(groups)
    lo, hi = grid.bounds
    return grid._replace(bounds=(lo.masked_fill(unset, -math.inf), hi.masked_fill(unset, math.inf)))


def _gradients(g: Tensor, x: Tensor, low: Tensor, high: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor]:
    found = run_backward(g, x, _grid(x, low, high, settings))
    return found.input, like(found.below, low), like(found.above, high)


def _quantize(x: Tensor, low: Tensor, high: Tensor, settings: _Settings) -> Tensor:
    return kernels.fake_quantize(x, _grid(x, low, high, settings))


_LearnedRange = differentiable(_quantize, _gradients)


class FakeQuantWithMinMaxVars(_Vars):
    """``(x, min, max) → y``, with one range, or one for each element of the flattened x."""

    def __call__(self, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
        settings = self._check(x, min, max)
        quantize = _LearnedRange.apply if needs_gradient(min, max) else _quantize
        return quantize(x, min, max, settings)


class FakeQuantWithMinMaxVarsPerChannel(FakeQuantWithMinMaxVars):
    """``FakeQuantWithMinMaxVars`` with a range for each slice along the last axis."""

    _per_channel = True


class FakeQuantWithMinMaxVarsGradient(_Vars):
    """``(g, x, min, max) → (dx, dmin, dmax)``: each end of the range collects g from the elements that it clips."""

    def __call__(self, g: Tensor, x: Tensor, min: Tensor, max: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        settings = self._check(x, min, max)
        self._expect(x, x.shape, g=g)
        return _gradients(g, x, min, max, settings)


class FakeQuantWithMinMaxVarsPerChannelGradient(FakeQuantWithMinMaxVarsGradient):
    """The gradients of ``FakeQuantWithMinMaxVarsPerChannel``."""

    _per_channel = True
