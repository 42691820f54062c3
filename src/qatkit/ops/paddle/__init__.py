"""Paddle's quantization ops, as functions."""

from qatkit.compat.paddle.ops.dequantizing import fake_channel_wise_dequantize_max_abs, fake_dequantize_max_abs
from qatkit.compat.paddle.ops.dynamic import (
    fake_channel_wise_quantize_abs_max,
    fake_channel_wise_quantize_dequantize_abs_max,
    fake_quantize_abs_max,
    fake_quantize_dequantize_abs_max,
)
from qatkit.compat.paddle.ops.linear import dequantize_linear, quantize_linear
from qatkit.compat.paddle.ops.running import (
    fake_quantize_dequantize_moving_average_abs_max,
    fake_quantize_moving_average_abs_max,
    fake_quantize_range_abs_max,
    moving_average_abs_max_scale,
)
from qatkit.compat.paddle.ops.straight_through import straight_through_estimator_grad

__all__ = [
    "dequantize_linear",
    "fake_channel_wise_dequantize_max_abs",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
    "fake_dequantize_max_abs",
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_range_abs_max",
    "moving_average_abs_max_scale",
    "quantize_linear",
    "straight_through_estimator_grad",
]
