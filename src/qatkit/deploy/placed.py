"""Grids that the plan does not hold, in ONNX's terms: those of hand-placed layers, and ranges computed at run time.

QuantizeLinear rounds ties to even. A layer that rounds them otherwise differs from its file by one step on exact ties.
"""

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Groups
from qatkit.formats.ranges import SMALLEST_SCALE
from qatkit.kernels import Grid, reference
from qatkit.passes.freezing import FrozenWeight


def output_step(grid: Grid) -> Tensor:
    return grid.scale if grid.step is None else grid.step


def keeps_scale(grid: Grid) -> bool:
    """Whether the grid dequantizes by the step that it quantized with, as against returning codes."""
    step = output_step(grid) * (1 if grid.gain is None else grid.gain)
    return bool((torch.isclose(step, grid.scale, rtol=1e-5, atol=0) | (output_step(grid) == 0)).all())


def _whole_shift(grid: Grid) -> Tensor | None:
    """Return the shift in steps, or None if zero is no level of the grid."""
    step = output_step(grid)
    steps = torch.zeros_like(step) if grid.shift is None else torch.where(step == 0, 0.0, grid.shift / step)
    return steps.round() if bool(((steps - steps.round()).abs() < 1e-2).all()) else None


def as_static(grid: Grid) -> Grid | None:
    """Return the same levels as one scale and zero point, if they can be written so."""
    shift = _whole_shift(grid)
    if any(t.numel() != 1 for t in grid.tensors()) or shift is None or not keeps_scale(grid) or grid.rounding == "e4m3":
        return None
    low, high = (float(limit + shift) for limit in reference.code_limits(grid))
    step = output_step(grid).detach().float().reshape(())
    if not (step > 0 and low <= 0 <= high < low + 2**16 and low.is_integer() and high.is_integer()):
        return None
    if -128 <= low < 0 and high <= 127:
        return Grid(step, None, low, high)
    return Grid(step, torch.tensor(-low), 0, high - low)


def as_frozen(name: str, weight: Tensor, grid: Grid) -> FrozenWeight | None:
    """Return a weight as integers, if it has one scale, or one per slice along one axis."""
    shift, step = _whole_shift(grid), output_step(grid).detach().float()
    step = step.expand(torch.broadcast_shapes(step.shape, grid.scale.shape))
    axes = [weight.dim() - step.dim() + axis for axis, size in enumerate(step.shape) if size > 1]
    if shift is None or len(axes) > 1 or grid.rounding == "e4m3" or not bool((step >= 0).all()):
        return None
    values = kernels.fake_quantize(weight.detach().float(), grid.map(torch.Tensor.detach))
    codes = torch.where(step == 0, 0.0, values / step).round()
    if not codes.numel() or not bool(codes.isfinite().all()):
        return None
    groups = Groups(axes[0] if axes else None)
    scale = step.reshape(groups.shape(weight.shape)).clamp_min(SMALLEST_SCALE)
    for bits, signed, unsigned in ((8, torch.int8, torch.uint8), (16, torch.int32, torch.int32)):
        if -(2 ** (bits - 1)) <= codes.min() and codes.max() < 2 ** (bits - 1):
            return FrozenWeight(name, codes.to(signed), scale, None, groups, bits)
        zero = -groups.min_max(codes)[0].clamp(max=0)
        shifted = codes + groups.spread(zero, codes.shape)
        if shifted.max() < 2**bits:
            return FrozenWeight(name, shifted.to(unsigned), scale, zero.to(unsigned), groups, bits)
    return None


def has_quantize_linear(grid: Grid) -> bool:
    """Whether one QuantizeLinear with a computed scale can do the grid's work."""
    if isinstance(grid.qmin, Tensor) or isinstance(grid.qmax, Tensor) or grid.zero_point is not None:
        return False
    single = all(tensor.numel() == 1 for tensor in grid.tensors())
    return single and grid.qmin <= 0 <= grid.qmax < grid.qmin + 256 and grid.rounding != "e4m3" and keeps_scale(grid)


def trace_quantize_linear(x: Tensor, grid: Grid) -> Tensor:
    """Write Q/DQ for a grid whose tensors are themselves traced."""
    low, high = grid.qmin, grid.qmax
    step = output_step(grid).reshape(()).clamp_min(SMALLEST_SCALE)
    zero = torch.tensor(128 if -128 <= low < 0 and high <= 127 else -low, dtype=torch.uint8)
    shift = None if grid.shift is None else grid.shift.reshape(())
    clamped = (x if shift is None else x - shift).clamp(low * step, high * step)
    codes = torch.onnx.ops.symbolic("QuantizeLinear", (clamped, step, zero), dtype=torch.uint8, shape=x.shape)
    y = torch.onnx.ops.symbolic("DequantizeLinear", (codes, step, zero), dtype=torch.float32, shape=x.shape)
    return y if shift is None else y + shift


def trace_min_max(x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    padded = [1] * (x.dim() - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if isinstance(size, int) and size == 1]
    return (x.amin(axes).reshape(shape), x.amax(axes).reshape(shape)) if axes else (x, x)
