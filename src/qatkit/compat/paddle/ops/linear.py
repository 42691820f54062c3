"""The pair of ops of Paddle's QDQ format. Here ``quant_axis=-1`` means one threshold for the whole tensor."""

from typing import Any

from torch import Tensor

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.ops import arguments
from qatkit.compat.paddle.ops.arithmetic import dequantize_by_threshold, quantize_by_threshold, top_code
from qatkit.compat.paddle.ops.dynamic import measure_threshold
from qatkit.compat.paddle.ops.running import advance_average
from qatkit.support.checks import check_bool, check_integer


def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    accum: Tensor | None = None,
    state: Tensor | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
    moving_rate: float = 0.9,
) -> Tensor:
    """Return the codes of ``x``, where the threshold ``scale`` has the code ``qmax``.

    ``qmax`` defaults to the greatest code of ``bit_length``. The least code follows from it and ``round_type``, and
    zero has the code 0, so ``qmin`` and ``zero_point`` have no effect. ``only_observer`` returns ``x`` itself.

    Unless ``is_test``, ``scale`` is first updated in place: per tensor by the moving average, along with ``accum`` and
    ``state`` (shape [1], from 1), and per channel to the greatest magnitudes of ``x``.
    """
    owner = "quantize_linear"
    check_tensor(owner, "x", x)
    top = _checked_top(owner, bit_length, qmin, qmax, round_type, is_test, only_observer, moving_rate)
    axis = _checked_axis(owner, x, scale, quant_axis)
    if axis is None:
        scale = advance_average(owner, x, scale, accum, state, moving_rate, is_test)
    elif not is_test:
        scale = measure_threshold(owner, x, scale, axis)
    return x if only_observer else quantize_by_threshold(x, scale, top, round_type, axis, codes=True)


def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
    moving_rate: float = 0.9,
) -> Tensor:
    """Return ``x * scale / qmax``, or with ``only_observer`` ``x`` itself. It takes ``quantize_linear``'s keywords."""
    owner = "dequantize_linear"
    arguments.check_codes(owner, "x", x)
    top = _checked_top(owner, bit_length, qmin, qmax, round_type, is_test, only_observer, moving_rate)
    axis = _checked_axis(owner, x, scale, quant_axis)
    return x if only_observer else dequantize_by_threshold(x, scale, top, axis)


def _checked_top(
    owner: str, bits: Any, qmin: Any, qmax: Any, round_type: Any, is_test: Any, only_observer: Any, rate: Any
) -> int:
    arguments.check_bits(owner, "bit_length", bits)
    check_integer(owner, "round_type", round_type, 0, 1)
    check_bool(owner, "is_test", is_test)
    check_bool(owner, "only_observer", only_observer)
    arguments.check_rate(owner, rate)
    top = top_code(bits) if qmax is None else qmax
    check_integer(owner, "qmax", top, 1, 2**arguments.MAX_BITS - 1)
    if qmin is not None:
        check_integer(owner, "qmin", qmin, -(2**arguments.MAX_BITS), top)
    return top


def _checked_axis(owner: str, x: Tensor, scale: Any, quant_axis: Any) -> int | None:
    check_integer(owner, "quant_axis", quant_axis, -1)
    length = 1 if quant_axis == -1 else arguments.channels_along(owner, "quant_axis", quant_axis, x)
    arguments.check_state(owner, f"scale (for quant_axis={quant_axis})", scale, x, length)
    return None if quant_axis == -1 else quant_axis
