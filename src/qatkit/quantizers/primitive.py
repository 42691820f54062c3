"""``qatkit.fake_quantize``: the public, differentiable function, which checks its arguments for the kernels."""

from typing import Any

import torch
from torch import Tensor

from qatkit.formats.groups import Groups
from qatkit.kernels import Grid, arithmetic_dtype
from qatkit.kernels.dispatch import has_memory, is_traced
from qatkit.support.checks import check_integer
from qatkit.support.errors import QuantizationError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int32, torch.int64, torch.int8, torch.uint8)
_WHOLE = Groups()


def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    qmin: int,
    qmax: int,
    *,
    axis: int | None = None,
    block_size: int | None = None,
) -> Tensor:
    """Return ``(clamp(round(x / scale) + zero_point, qmin, qmax) - zero_point) * scale``, with ties to even.

    With v = x/scale and r = round(v) + zero_point, an element is inside if qmin ≤ r ≤ qmax. ∂x is 1 inside, else 0;
    ∂scale is round(v) − v inside, else clamp(r) − zero_point; ∂zero_point is 0 inside, else −scale.
    These are the gradients of LSQ (Esser et al., 2020), without its scaling factor.

    Args:
        scale: one value; with ``axis``, one per slice along it; with ``block_size`` too, x's shape with ``axis``
            counting blocks, as in ONNX. The last block may be short.
        zero_point: like ``scale``, or one value for all.
    """
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise QuantizationError(f"fake_quantize: x must be a floating-point tensor, not {found}")
    if not (isinstance(qmin, int) and isinstance(qmax, int) and qmin < qmax):
        raise QuantizationError(
            f"fake_quantize: qmin and qmax must be integers with qmin < qmax, not {qmin!r}, {qmax!r}"
        )
    groups = _groups(x, axis, block_size)
    shape = groups.shape(x.shape)
    steps = _parameter("scale", scale, x, shape)
    # Looking at values would stall a GPU and break a trace.
    readable = not is_traced() and x.is_cpu and has_memory(steps)
    if readable and steps.numel():
        least = steps.detach().min().item() if shape else steps.item()
        if not least > 0:
            raise QuantizationError(f"fake_quantize: scale must be positive, not {least}")
    if readable and type(zero_point) is Tensor and zero_point.dtype in _INTEGERS and zero_point.shape in ((), (1,)):
        zero_point = zero_point.item() if has_memory(zero_point) and zero_point.is_cpu else zero_point
    if isinstance(zero_point, int | float):
        return groups.fake_quantize(x, Grid(steps, None, qmin - zero_point, qmax - zero_point))
    return groups.fake_quantize(x, Grid(steps, _parameter("zero_point", zero_point, x, shape), qmin, qmax))


def _groups(x: Tensor, axis: int | None, block_size: int | None) -> Groups:
    if axis is None:
        if block_size is not None:
            raise QuantizationError("fake_quantize: block_size needs the axis that the blocks lie along")
        return _WHOLE
    check_integer("fake_quantize", "axis", axis, -x.dim(), x.dim() - 1)
    if block_size is not None:
        check_integer("fake_quantize", "block_size", block_size, 1)
    return Groups(axis % x.dim(), block_size)


def _parameter(name: str, value: Any, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    dtype = arithmetic_dtype(x)
    if isinstance(value, int | float):
        return torch.full(shape, value, dtype=dtype, device=x.device)
    if not isinstance(value, Tensor) or value.is_complex():
        raise QuantizationError(f"fake_quantize: {name} must be a real tensor or a number, not {type(value).__name__}")
    if value.dtype != dtype or value.device != x.device:
        value = value.to(x.device, dtype)
    if value.shape == shape or (not shape and value.shape == (1,) and x.dim()):
        return value
    if value.numel() == 1 and (name == "zero_point" or all(size == 1 for size in shape)):
        return value.reshape(()).expand(shape)
    raise QuantizationError(
        f"fake_quantize: {name} must have shape {list(shape)} for x of shape {list(x.shape)} with this axis and "
        f"block_size, not {list(value.shape)}"
    )
