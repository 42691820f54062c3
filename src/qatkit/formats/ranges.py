"""Range rules: how a range follows from the data.

An update works on a stack of quantizers at once, so that a step costs a few operators however many there are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qatkit.kernels import divide
from qatkit.kernels.grid import Inside

START_WEIGHT = 4.0  # How many steps the first range counts for in a moving average.
LOG_LIMIT = 12.0  # How far, as a logarithm, a learned step can move from its calibrated value.


class Settings(Protocol):
    """What the rules read of a ``Format``."""

    @property
    def decay(self) -> float: ...
    @property
    def window(self) -> int: ...


class Fitted(NamedTuple):
    """A range ``[..., 2]`` with the grid that covers it."""

    range: Tensor
    scale: Tensor
    zero_point: Tensor | None
    qmin: float
    qmax: float


class RangeRule(NamedTuple):
    """One choice of ``Format.range``.

    Attributes:
        update: maps the ranges so far and those of the last step, both ``[N, 2]``, and the rule's memory to the new
            ranges and memory. None holds the ranges still.
        remember: maps the first ranges to the first memory, ``[N, k]``.
        averages: whether ``update`` comes to the steps' mean extremes, and not to their greatest.
        learn: maps the calibrated grid and ``learned`` offsets per scale, all zero at first, to a scale and zero point.
            Weight decay therefore pulls a grid toward calibration, not toward zero.
        symmetric: the symmetry that the rule needs, if any.
        dynamic: whether an activation takes its range from each tensor afresh, as a weight does.
        search: the calibration method that finds the range, in place of the extremes.
        full_range: whether a symmetric grid reaches one code further below zero than above.
        pairs: whether a weight's range also covers the sums of neighbours, which then can't overflow 16 bits.
        inside: which elements pass a gradient, as in ``Grid``.
        fixed: the start and the length of a range that no data moves. It ends a step beyond the last level. A
            symmetric grid goes from -1 to 1 instead.
    """

    update: Callable[[Settings, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    remember: Callable[[Settings, Tensor], Tensor] = lambda settings, first: first[:, :0]
    averages: bool = False
    learn: Callable[[Fitted, Tensor], tuple[Tensor, Tensor | None]] | None = None
    learned: int = 0
    symmetric: bool | None = None
    dynamic: bool = False
    search: str | None = None
    full_range: bool = False
    pairs: bool = False
    inside: Inside = "code"
    fixed: tuple[float, float] | None = None


def _peak(ranges: Tensor) -> Tensor:
    return ranges.abs().amax(1, keepdim=True)


def _around_zero(peak: Tensor) -> Tensor:
    return torch.cat([-peak, peak], dim=1)


def _union(settings: Settings, old: Tensor, new: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Widen the range to hold everything seen so far."""
    return torch.stack([torch.minimum(old[:, 0], new[:, 0]), torch.maximum(old[:, 1], new[:, 1])], dim=1), memory


def _moving(settings: Settings, old: Tensor, new: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    # This is a plain mean until that moves more slowly than the decay. Calibration sees eval mode, and under dropout or
    # fresh batch norms the ranges of training are others, which a decay of 0.99 would take hundreds of steps to reach.
    weight = weight + 1
    # This is ``torch.lerp``, written out so that the fused kernels can match it bit for bit.
    share, way = (1 / weight).clamp_min(1 - settings.decay), new - old
    return torch.where(share < 0.5, old + share * way, new - way * (1 - share)), weight


def _averaged(settings: Settings, old: Tensor, new: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    # accum / state with accum ← decay·accum + peak, kept as the quotient, since the sum could overflow.
    state = settings.decay * state + 1
    return _around_zero(torch.lerp(_peak(old), _peak(new), 1 / state)), state


def _windowed(settings: Settings, old: Tensor, new: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    peaks = torch.cat([_peak(new), peaks[:, :-1]], dim=1)
    return _around_zero(_peak(peaks)), peaks


def _first_window(settings: Settings, first: Tensor) -> Tensor:
    return torch.nn.functional.pad(_peak(first), (0, settings.window - 1))


def _rounded(zero: Tensor, start: Fitted) -> Tensor:
    """Return the nearest code, with the gradient of the unrounded value."""
    return zero.detach().round().clamp(start.qmin, start.qmax) + (zero - zero.detach())


def _learned_step(start: Fitted, offsets: Tensor) -> tuple[Tensor, Tensor | None]:
    """LSQ (Esser et al., 2020), with the step learned as the logarithm of a factor on its calibrated value."""
    return start.scale * offsets[..., 0].exp(), start.zero_point


def _learned_offset(start: Fitted, offsets: Tensor) -> tuple[Tensor, Tensor | None]:
    """LSQ+ (Bhalgat et al., 2020), which learns the zero point along with the step."""
    zero = start.zero_point + offsets[..., 1] * (start.qmax - start.qmin)  # type: ignore[operator]
    return _learned_step(start, offsets)[0], _rounded(zero, start)


def _learned_clamps(start: Fitted, offsets: Tensor) -> tuple[Tensor, Tensor | None]:
    """MindSpore's ULQ, which learns the two ends of the range."""
    levels = start.qmax - start.qmin
    low, high = (start.range + offsets * (start.scale * levels).unsqueeze(-1)).unbind(-1)
    low = low.clamp(max=0)
    scale = torch.maximum(divide(high.clamp(min=0) - low, levels), start.scale * math.exp(-LOG_LIMIT))
    return scale, _rounded(start.qmin - low / scale, start)


def bounded(offsets: Tensor) -> Tensor:
    """Return learned offsets that give a positive, finite scale whatever the optimizer has done to them."""
    return offsets.float().nan_to_num().clamp(-LOG_LIMIT, LOG_LIMIT)


SEARCHED = ("searched", "searched_signed", "searched_affine")
"""Under these rules a search sets a weight's scales, and its quantizer stores those in place of a range."""

RANGE_RULES = {
    "minmax": RangeRule(_union),
    "moving_minmax": RangeRule(_moving, lambda _, first: torch.full_like(first[:, :1], START_WEIGHT), averages=True),
    "abs_max": RangeRule(symmetric=True, dynamic=True),
    "paired": RangeRule(symmetric=True, pairs=True),
    "moving_abs_max": RangeRule(
        _averaged, lambda _, first: torch.ones_like(first[:, :1]), averages=True, symmetric=True
    ),
    "window_abs_max": RangeRule(_windowed, _first_window, symmetric=True),
    "learned": RangeRule(learn=_learned_step, learned=1),
    "learned_offset": RangeRule(learn=_learned_offset, learned=2, symmetric=False),
    "ulq": RangeRule(learn=_learned_clamps, learned=2, symmetric=False, inside="unrounded"),
    "arq": RangeRule(_union, full_range=True, inside="all"),
    "ifmr": RangeRule(search="ifmr"),
    "sigmoid": RangeRule(fixed=(0.0, 1.0)),
    "tanh": RangeRule(fixed=(-1.0, 2.0)),
    **{name: RangeRule(learn=_learned_step, learned=1, symmetric=name != "searched_affine") for name in SEARCHED},
}
