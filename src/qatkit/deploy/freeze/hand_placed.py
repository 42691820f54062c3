"""The grids of hand-placed layers and of Paddle's rules, as a scale and a zero point.

A runtime rounds ties to even. A layer that rounds them otherwise differs from its file by one step on exact ties.
"""

import itertools

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Groups
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import NUMBER_TYPES, SMALLEST_SCALE
from qatkit.kernels import Grid, reference


def keeps_scale(grid: Grid) -> bool:
    """Whether the grid dequantizes by the step that it quantized with, as against returning codes."""
    step = grid.output_step * (1 if grid.gain is None else grid.gain)
    return bool((torch.isclose(step, grid.scale, rtol=1e-5, atol=0) | (grid.output_step == 0)).all())


def _whole_shift(grid: Grid) -> Tensor | None:
    """Return the shift in steps, or None if zero is no level of the grid."""
    step = grid.output_step
    steps = torch.zeros_like(step) if grid.shift is None else torch.where(step == 0, 0.0, grid.shift / step)
    return steps.round() if bool(((steps - steps.round()).abs() < 1e-2).all()) else None


def as_constant(grid: Grid) -> Grid | None:
    """Return the same levels as one scale and zero point, if they can be written so."""
    shift = _whole_shift(grid)
    if any(t.numel() != 1 for t in grid.tensors()) or shift is None or not keeps_scale(grid) or grid.levels != "int":
        return None
    low, high = (float(limit + shift) for limit in reference.code_limits(grid))
    step = grid.output_step.detach().float().reshape(())
    if not (step > 0 and low <= 0 <= high < low + 2**16 and low.is_integer() and high.is_integer()):
        return None
    return Grid(step, None, low, high)


def as_codes(name: str, weight: Tensor, grid: Grid) -> QuantizedTensor | None:
    """Return a weight as integers, if it has one scale, or one per slice along one axis."""
    step = grid.output_step.detach().float()
    step = step.expand(torch.broadcast_shapes(step.shape, grid.scale.shape))
    axes = [weight.dim() - step.dim() + axis for axis, size in enumerate(step.shape) if size > 1]
    if _whole_shift(grid) is None or len(axes) > 1 or grid.levels != "int" or not bool((step >= 0).all()):
        return None
    values = kernels.fake_quantize(weight.detach().float(), grid.map(torch.Tensor.detach))
    codes, groups = torch.where(step == 0, 0.0, values / step).round(), Groups(axes[0] if axes else None)
    if not codes.numel() or not bool(codes.isfinite().all()):
        return None
    scale, (low, high) = step.reshape(groups.shape(weight.shape)).clamp_min(SMALLEST_SCALE), groups.min_max(codes)
    for bits, zero in itertools.product((8, 16), (None, -low.clamp(max=0))):
        qmin, qmax = NUMBER_TYPES["int"].limits(bits, zero is None)
        if low.min() >= qmin and high.max() <= qmax if zero is None else (high + zero).max() <= qmax:
            return QuantizedTensor.of(name, values, Grid(scale, zero, qmin, qmax), groups, bits)
    return None


def has_one_scale(grid: Grid) -> bool:
    """Whether a byte and one scale, which may be computed at run time, can do the grid's work after its shift."""
    if isinstance(grid.qmin, Tensor) or isinstance(grid.qmax, Tensor) or grid.zero_point is not None:
        return False
    single = all(tensor.numel() == 1 for tensor in grid.tensors())
    return single and grid.qmin <= 0 <= grid.qmax < grid.qmin + 256 and grid.levels == "int" and keeps_scale(grid)
