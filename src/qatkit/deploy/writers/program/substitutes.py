"""Integer ops that a converter would leave in float, as others that it knows and that compute the same codes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from qatkit.deploy.writers import integer_operands
from qatkit.deploy.writers.program.coded import Coded, FxBuilder
from qatkit.deploy.writers.standard_ops import AffineArguments
from qatkit.formats.tensor import QuantizedTensor
from qatkit.quantizers.quantizer import Clip

aten = torch.ops.aten


class QdqGroup(NamedTuple):
    """An op on codes whose result, of the shape ``wanted``, goes straight onto ``grid``. ``shape`` is its input's."""

    build: FxBuilder
    shape: Any
    wanted: Any
    grid: AffineArguments
    clip: Clip
    weight: QuantizedTensor | None

    def result(self, op: Any, *args: Any) -> Coded:
        return self.build.coded(self.build.call(op, *args), self.grid, self.clip)


def _with_number(
    op: Any, group: QdqGroup, x: Coded, number: Any, *rest: Any, swapped: bool = False, **options: Any
) -> Any:
    if not isinstance(number, int | float) or rest or options:
        return None
    code, scale = integer_operands.of_number(number)
    grid = group.grid._replace(scale=scale, zero_point=0)
    other = group.build.coded(torch.full([1] * len(group.shape), code * scale), grid)
    return group.result(op, *((other, x) if swapped else (x, other)))


def _divide(group: QdqGroup, x: Coded, number: Any, **options: Any) -> Any:
    return _with_number(aten.mul.Tensor, group, x, 1 / number, **options) if isinstance(number, int | float) else None


def _hardswish(group: QdqGroup, x: Coded) -> Any:
    """It has no kernel for 16 bits, where the steps of its gate are too fine to matter."""
    if torch.int16 not in (x.grid.dtype, group.grid.dtype):
        return None
    to_one, to_six = (AffineArguments(end / 32767, 0, -32768, 32767, torch.int16) for end in (1, 6))
    gate = _with_number(aten.add.Tensor, group._replace(grid=to_six, clip=(0.0, 6.0)), x, 3)
    gate = _with_number(aten.mul.Tensor, group._replace(grid=to_one, clip=None), gate, 1 / 6)
    return group.result(aten.mul.Tensor, x, gate)


def _clamp(group: QdqGroup, x: Coded, low: Any = None, high: Any = None) -> Any:
    """In 16 bits the builder has to see the limits, since the converter would store them in 8."""
    if group.grid.dtype != torch.int16 or not all(isinstance(end, int | float | None) for end in (low, high)):
        return None
    y = group.build.coded(x, group.grid, (-math.inf if low is None else low, math.inf if high is None else high))
    return y if group.clip is None else group.build.coded(y, group.grid, group.clip)


def _mean(group: QdqGroup, x: Coded, axes: Any = (), *_: Any, **options: Any) -> Any:
    if len(group.shape) != 4 or {axis % 4 for axis in axes or ()} != {2, 3}:
        return None
    means = group.result(aten.mean.dim, x, [2, 3], True)
    return means if len(group.wanted) == 4 else group.build.reshaped(means, group.wanted)


def _pool(group: QdqGroup, x: Coded, size: Any) -> Any:
    return _mean(group, x, (2, 3)) if list(size) == [1, 1] else None


def _softmax(group: QdqGroup, x: Coded, axis: int, *_: Any) -> Any:
    """Over the rows of a matrix, since a converter may move any axis of an image."""
    build, shape, axis = group.build, list(group.shape), axis % len(group.shape)
    is_last, shape[axis], shape[-1] = axis == len(shape) - 1, shape[-1], shape[axis]
    rows = build.reshaped(x if is_last else build.moved(x, aten.transpose.int, axis, -1), [-1, shape[-1]])
    y = build.reshaped(group.result(aten.softmax.int, rows, -1), shape)
    return y if is_last else build.moved(y, aten.transpose.int, axis, -1)


def _batch_norm(
    group: QdqGroup, x: Coded, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> Any:
    build, shape = group.build, group.shape
    gain, offset = integer_operands.of_batch_norm(weight, bias, mean, variance, eps, x.grid.scale)
    image = x if len(shape) == 4 else build.reshaped(x, [*shape[:2], shape[2:].numel(), 1])
    y = group.result(aten.conv2d.default, image, build.weight(gain), offset, [1, 1], [0, 0], [1, 1], shape[1])
    return (y if len(shape) == 4 else build.reshaped(y, shape),)


def _transposed(
    group: QdqGroup, x: Coded, _: Any, bias: Any = None, stride: Any = (1, 1), padding: Any = (0, 0), *rest: Any
) -> Any:
    """Compute each place within a stride as more channels, and interleave those. No step has over four axes."""
    if group.weight is None:
        return None
    build, weight, (batch, channels, *wanted) = (
        group.build,
        integer_operands.of_transposed(group.weight, stride),
        group.wanted,
    )
    margins, lengths, starts = [], [], []
    for size, kernel, step, pad, count in zip(
        group.shape[2:], weight.codes.shape[2:], stride, padding, wanted, strict=True
    ):
        extra = int(pad + count > (size + kernel - 1) * step)  # output_padding may reach beyond the last window.
        margins.append(kernel - 1 + extra)
        lengths.append(size + kernel - 1 + 2 * extra)
        starts.append(pad + extra * step)
    bias = None if bias is None else bias.repeat(stride[0] * stride[1])
    y = group.result(aten.conv2d.default, x, build.weight(weight), bias, [1, 1], margins)
    y = build.moved(y, aten.permute.default, [0, 2, 3, 1])
    y = build.moved(
        build.reshaped(y, [batch * lengths[0], lengths[1], stride[0], -1]), aten.permute.default, [0, 2, 1, 3]
    )
    y = build.reshaped(y, [batch, lengths[0] * stride[0], -1, channels])
    for axis, (start, count) in enumerate(zip(starts, wanted, strict=True), 1):
        y = build.moved(y, aten.slice.Tensor, axis, start, start + count)
    return build.moved(y, aten.permute.default, [0, 3, 1, 2])


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "add": partial(_with_number, aten.add.Tensor),
    "sub": partial(_with_number, aten.sub.Tensor),
    "rsub": partial(_with_number, aten.sub.Tensor, swapped=True),
    "mul": partial(_with_number, aten.mul.Tensor),
    "div": _divide,
    "hardswish": _hardswish,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda group, x, high: _clamp(group, x, None, high),
    "hardtanh": lambda group, x, low=-1.0, high=1.0: _clamp(group, x, low, high),
    "mean": _mean,
    "adaptive_avg_pool2d": _pool,
    "softmax": _softmax,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "conv_transpose2d": _transposed,
}
"""Each takes the op's own arguments after the group, and returns its result, or None to leave it as it is."""
