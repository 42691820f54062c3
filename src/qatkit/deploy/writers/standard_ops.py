"""Grids and integer weights as PyTorch's ``quantized_decomposed`` ops."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import Clip
from qatkit.recording.calls import ROLES, Call
from qatkit.support.torch_internals import quantized_ops


class AffineArguments(NamedTuple):
    """The arguments of ``quantize_per_tensor`` after its input. Codes are signed, as every backend takes them."""

    scale: float
    zero_point: int
    qmin: int
    qmax: int
    dtype: torch.dtype

    @classmethod
    def of(cls, grid: Grid) -> "AffineArguments | None":
        """Return None for a grid that these ops can't express. It needs values, which a trace has none of."""
        if not grid.is_affine or grid.levels != "int" or grid.scale.numel() != 1:
            return None
        low, high = int(grid.qmin), int(grid.qmax)
        dtype, half = (torch.int8, 2**7) if high - low < 2**8 else (torch.int16, 2**15)
        zero, shift = 0 if grid.zero_point is None else int(grid.zero_point), half * (low >= 0)
        return cls(float(grid.scale), zero - shift, low - shift, high - shift, dtype)

    def quantize(self, x: Tensor, clip: Clip = None) -> Tensor:
        """A ReLU stays in the graph, for the backend to fuse. Other limits only count if they lie within the grid."""
        if clip == (0.0, math.inf):
            x = F.relu(x)
        elif clip == (0.0, 6.0):
            x = F.hardtanh(x, *clip)
        elif clip is not None:
            low, high = (end / self.scale + self.zero_point for end in clip)
            if low >= self.qmin + 0.5 or high <= self.qmax - 0.5:
                x = x.clamp(*(None if math.isinf(end) else end for end in clip))
        return quantized_ops().quantize_per_tensor(x, *self)

    def dequantize(self, codes: Tensor) -> Tensor:
        return quantized_ops().dequantize_per_tensor(codes, *self)


def per_token(x: Tensor, grid: Grid | None) -> Tensor:
    """Put each token on ``grid``, or without one on the asymmetric int8 grid that the backend works out."""
    ops = quantized_ops()
    arguments: tuple[Any, ...]
    if grid is None:
        chosen = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        arguments = chosen[0], chosen[1], -128, 127, torch.int8
    else:
        shift = 128 * (grid.qmin >= 0)
        zero = torch.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point
        arguments = grid.scale, zero - shift, int(grid.qmin) - shift, int(grid.qmax) - shift, torch.int8
    return ops.dequantize_per_token(ops.quantize_per_token(x, *arguments), *arguments, torch.float32)


def run_layer(call: Call, weight: Tensor, bias: Tensor | None, own_bias: bool) -> Tensor:
    """Run a weighted op, on a matrix that has a row for each output. An ``own_bias`` is added as it is."""
    x = call.get(ROLES[call.kind].input)
    if call.kind not in ("matmul", "addmm"):
        return call.run_on(x, weight, bias)
    if own_bias or bias is None:
        return F.linear(x, weight, bias)
    return F.linear(x, weight) * call.kwargs.get("alpha", 1) + bias * call.kwargs.get("beta", 1)


class StandardWeight(NamedTuple):
    """A weight with what a trace can't work out of it: its one scale and zero point as numbers, if it has only one.

    ``in_nibbles`` tells XNNPACK to store a matrix with a scale per channel in 4 bits, as it does any in blocks.
    """

    tensor: QuantizedTensor
    whole: tuple[float, int] | None
    signed: bool
    in_nibbles: bool = False

    @classmethod
    def of(cls, weight: QuantizedTensor) -> "StandardWeight":
        zero = weight.zero_point
        whole = None if weight.groups.axis is not None else (float(weight.scale), 0 if zero is None else int(zero))
        return cls(weight, whole, zero is None)

    def dequantize(self, *, from_floats: bool = False, operand: Callable[[Any], Any] = lambda x: x) -> Tensor:
        """With ``from_floats`` the graph quantizes the weight's values first. ``operand`` puts a tensor into it."""
        weight, ops = self.tensor, quantized_ops()
        (axis, block), codes, zero = weight.groups, weight.codes, weight.zero_point
        if (
            not weight.is_integer
            or weight.bits > 8
            or (block and (axis != 1 or codes.shape[1] % block or codes.dim() > 2))
        ):
            return operand(weight.dequantize())
        codes = operand(weight.dequantize() if from_floats else codes)
        limits = (-127, 127, torch.int8) if self.signed else (0, 255, torch.uint8)
        if self.signed and (self.in_nibbles or (block and weight.bits <= 4)):
            limits = -8, 7, torch.int8
        if block:
            return ops.dequantize_per_channel_group(
                codes, operand(weight.scale), operand(zero), *limits, block, torch.float32
            )
        name, grid = ("tensor", self.whole) if self.whole else ("channel", (operand(weight.scale), operand(zero), axis))
        codes = getattr(ops, f"quantize_per_{name}")(codes, *grid, *limits) if from_floats else codes
        return getattr(ops, f"dequantize_per_{name}")(codes, *grid, *limits)
