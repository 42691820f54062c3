"""The ops whose threshold is the greatest magnitude of the tensor at hand.

Each returns the quantized tensor and the threshold. A ``scale`` tensor, if given, receives the threshold in place.
"""

import torch
from torch import Tensor

from qatkit.compat.paddle.ops.arguments import channels_along, check_state, checked_top
from qatkit.compat.paddle.ops.arithmetic import quantize_by_threshold
from qatkit.compat.paddle.ops.thresholds import abs_max, may_write, peak
from qatkit.support.checks import check_bool


def fake_quantize_abs_max(
    x: Tensor, scale: Tensor | None = None, *, bit_length: int = 8, round_type: int = 1
) -> tuple[Tensor, Tensor]:
    """Return the codes of ``x`` and its threshold, of shape [1]. ``scale`` receives the threshold in place."""
    owner = "fake_quantize_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    threshold = measure_threshold(owner, x, scale)
    return quantize_by_threshold(x, threshold, top, round_type, codes=True), threshold


def fake_quantize_dequantize_abs_max(
    x: Tensor, scale: Tensor | None = None, *, bit_length: int = 8, round_type: int = 1
) -> tuple[Tensor, Tensor]:
    """Return ``x`` on its grid, and its threshold. ``scale`` receives the threshold in place."""
    owner = "fake_quantize_dequantize_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    threshold = measure_threshold(owner, x, scale)
    return quantize_by_threshold(x, threshold, top, round_type), threshold


def fake_channel_wise_quantize_abs_max(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
    is_test: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the codes of ``x`` and one threshold per slice along ``quant_axis``.

    ``scale`` receives the thresholds in place; with ``is_test`` it supplies them. Without it they come from ``x``.
    """
    owner = "fake_channel_wise_quantize_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    channels = channels_along(owner, "quant_axis", quant_axis, x)
    check_bool(owner, "is_test", is_test)
    if is_test and scale is not None:
        check_state(owner, "scale", scale, x, channels)
        threshold = scale.detach().reshape(-1).clone()
    else:
        threshold = measure_threshold(owner, x, scale, quant_axis)
    return quantize_by_threshold(x, threshold, top, round_type, quant_axis, codes=True), threshold


def fake_channel_wise_quantize_dequantize_abs_max(
    x: Tensor, scale: Tensor | None = None, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> tuple[Tensor, Tensor]:
    """Return ``x`` on one grid per slice along ``quant_axis``, and the thresholds, which ``scale`` receives."""
    owner = "fake_channel_wise_quantize_dequantize_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    channels_along(owner, "quant_axis", quant_axis, x)
    threshold = measure_threshold(owner, x, scale, quant_axis)
    return quantize_by_threshold(x, threshold, top, round_type, quant_axis), threshold


def measure_threshold(owner: str, x: Tensor, scale: Tensor | None, axis: int | None = None) -> Tensor:
    """Return the thresholds of ``x``, and write them into ``scale``."""
    threshold = abs_max(peak(x, axis))
    if scale is not None:
        check_state(owner, "scale", scale, x, len(threshold), read=False)
        if may_write(x):
            with torch.no_grad():
                scale.copy_(threshold.reshape(scale.shape))
    return threshold
