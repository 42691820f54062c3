"""Integer operands with which one of a runtime's kernels computes exactly an op that it lacks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.formats.groups import Groups
from qatkit.formats.tensor import QuantizedTensor
from qatkit.run.folding import BIAS_LIMIT


def of_number(number: float) -> tuple[int, float]:
    """Return an int8 code and its scale."""
    return (0, 1.0) if number == 0 else (127 if number > 0 else -127, abs(number) / 127)


def of_batch_norm(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float, input_scale: float
) -> tuple[QuantizedTensor, Tensor]:
    """Return the weight and the bias of the depthwise 1 × 1 convolution that a batch norm in eval is."""
    gain = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - gain * mean
    # A dead channel still needs a scale at which int32 holds its bias, and which a runtime's multiplier can express.
    least = (offset.abs() / BIAS_LIMIT / input_scale).clamp_min(1e-6 * float(gain.abs().max().clamp_min(1e-6)) / 127)
    scale = torch.maximum(gain.abs() / 127, least)
    codes = torch.round(gain / scale).to(torch.int8).view(-1, 1, 1, 1)
    return QuantizedTensor("batch_norm", codes, scale, None, Groups(0, None), 8), offset


def of_transposed(weight: QuantizedTensor, stride: Sequence[int]) -> QuantizedTensor:
    """Return a transposed convolution's weight for a plain one with a set of outputs per place in a stride."""
    (rows, columns), (height, width) = stride, weight.codes.shape[2:]
    codes = (
        F.pad(weight.codes, (0, -width % columns, 0, -height % rows))
        .unflatten(3, (-1, columns))
        .unflatten(2, (-1, rows))
    )
    codes = codes.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2).contiguous()
    if weight.groups.axis is None:
        return weight._replace(codes=codes)
    return weight._replace(codes=codes, scale=weight.scale.repeat(rows * columns), groups=Groups(0, None))
