"""The ops whose threshold follows a run of batches.

State tensors are updated in place, before the batch is quantized, unless ``is_test`` is set. One that is left out
starts from its initial value and is dropped after the call.
"""

import torch
from torch import Tensor

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.ops.arguments import check_rate, check_state, checked_top, state_or_new
from qatkit.compat.paddle.ops.arithmetic import quantize_by_threshold
from qatkit.compat.paddle.ops.thresholds import INITIAL_SCALE, may_write, peak, update_moving_average, update_window
from qatkit.support.checks import check_bool, check_integer


def fake_quantize_range_abs_max(
    x: Tensor,
    scale: Tensor | None = None,
    ring: Tensor | None = None,
    counter: Tensor | None = None,
    *,
    window_size: int = 10000,
    bit_length: int = 8,
    round_type: int = 1,
    is_test: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the codes of ``x`` and the threshold: the greatest magnitude of the last ``window_size`` batches.

    Updates in place ``scale`` (shape [1], from 0.001), ``ring`` (the batches' peaks, shape [window_size], from 0) and
    ``counter`` (the batches so far, int64 of shape [1], from 0).
    """
    owner = "fake_quantize_range_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    check_integer(owner, "window_size", window_size, 1)
    check_bool(owner, "is_test", is_test)
    scale = state_or_new(owner, "scale", scale, x, INITIAL_SCALE)
    ring = state_or_new(owner, "ring", ring, x, 0.0, window_size)
    if counter is None:
        counter = x.new_zeros(1, dtype=torch.int64)
    check_state(owner, "counter", counter, x, integer=True)
    if not is_test and may_write(x):
        update_window(peak(x), scale, ring.view(-1), counter)
    return quantize_by_threshold(x, scale, top, round_type, codes=True), _copy(scale)


def fake_quantize_moving_average_abs_max(
    x: Tensor,
    scale: Tensor | None = None,
    accum: Tensor | None = None,
    state: Tensor | None = None,
    *,
    moving_rate: float = 0.9,
    bit_length: int = 8,
    round_type: int = 1,
    is_test: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the codes of ``x`` and the threshold: a moving average of the batches' greatest magnitudes.

    Updates in place ``scale`` (from 0.001), ``accum`` and ``state`` (from 1), each of shape [1].
    """
    owner = "fake_quantize_moving_average_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    threshold = advance_average(owner, x, scale, accum, state, moving_rate, is_test)
    return quantize_by_threshold(x, threshold, top, round_type, codes=True), threshold


def fake_quantize_dequantize_moving_average_abs_max(
    x: Tensor,
    scale: Tensor | None = None,
    accum: Tensor | None = None,
    state: Tensor | None = None,
    *,
    moving_rate: float = 0.9,
    bit_length: int = 8,
    round_type: int = 1,
    is_test: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return ``x`` on the grid of the moving average, and the threshold.

    Updates in place ``scale`` (from 0.001), ``accum`` and ``state`` (from 1), each of shape [1].
    """
    owner = "fake_quantize_dequantize_moving_average_abs_max"
    top = checked_top(owner, x, bit_length, round_type)
    threshold = advance_average(owner, x, scale, accum, state, moving_rate, is_test)
    return quantize_by_threshold(x, threshold, top, round_type), threshold


def moving_average_abs_max_scale(
    x: Tensor,
    scale: Tensor | None = None,
    accum: Tensor | None = None,
    state: Tensor | None = None,
    *,
    moving_rate: float = 0.9,
    is_test: bool = False,
) -> Tensor:
    """Return ``x`` itself, after folding it into ``scale``, ``accum`` and ``state`` (shape [1], from 0) in place."""
    owner = "moving_average_abs_max_scale"
    check_tensor(owner, "x", x)
    advance_average(owner, x, scale, accum, state, moving_rate, is_test, initial=(0.0, 0.0))
    return x


def advance_average(
    owner: str,
    x: Tensor,
    scale: Tensor | None,
    accum: Tensor | None,
    state: Tensor | None,
    rate: float,
    is_test: bool,
    *,
    initial: tuple[float, float] = (INITIAL_SCALE, 1.0),
) -> Tensor:
    """Advance a moving average and return its threshold. ``initial`` is for a missing scale and for missing sums."""
    check_rate(owner, rate)
    check_bool(owner, "is_test", is_test)
    scale = state_or_new(owner, "scale", scale, x, initial[0])
    accum = state_or_new(owner, "accum", accum, x, initial[1])
    state = state_or_new(owner, "state", state, x, initial[1])
    if not is_test and may_write(x):
        update_moving_average(peak(x), scale, state, accum, rate)
    return _copy(scale)


def _copy(scale: Tensor) -> Tensor:
    return scale.detach().reshape(1).clone()
