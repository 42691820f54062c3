"""The ops that turn codes back into values. Codes may be floats or integers; integers give float32."""

from collections.abc import Sequence

from torch import Tensor

from qatkit.compat.paddle.ops.arguments import (
    channels_along,
    check_bits,
    check_codes,
    check_positive_number,
    check_state,
)
from qatkit.compat.paddle.ops.arithmetic import broadcast_threshold, dequantize_by_threshold, top_code
from qatkit.support.errors import QuantizationError


def fake_dequantize_max_abs(x: Tensor, scale: Tensor, *, max_range: float) -> Tensor:
    """Return ``x * scale / max_range``."""
    owner = "fake_dequantize_max_abs"
    check_codes(owner, "x", x)
    check_state(owner, "scale", scale, x)
    check_positive_number(owner, "max_range", max_range)
    return dequantize_by_threshold(x, scale, max_range)


def fake_channel_wise_dequantize_max_abs(
    x: Tensor,
    scale: Tensor,
    scale2: Tensor | None = None,
    *,
    quant_bits: Sequence[int] = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Tensor:
    """Return the values of codes with one threshold per slice along ``quant_axis``.

    With ``scale2``, ``x`` is a product of weight codes and activation codes: ``scale`` holds the weight's thresholds
    and runs along axis ``x_num_col_dims``, ``scale2`` is the activation's, and ``quant_bits`` has both widths.
    """
    owner = "fake_channel_wise_dequantize_max_abs"
    check_codes(owner, "x", x)
    count = 1 if scale2 is None else 2
    if not isinstance(quant_bits, list | tuple) or len(quant_bits) != count:
        raise QuantizationError(f"{owner}: quant_bits must list one width per scale, here {count}, not {quant_bits!r}")
    top = 1
    for bits in quant_bits:
        check_bits(owner, "quant_bits", bits)
        top *= top_code(bits)
    name, axis = ("quant_axis", quant_axis) if scale2 is None else ("x_num_col_dims", x_num_col_dims)
    check_state(owner, "scale", scale, x, channels_along(owner, name, axis, x))
    if scale2 is not None:
        check_state(owner, "scale2", scale2, x)
        scale = broadcast_threshold(scale, x, axis) * broadcast_threshold(scale2, x, None)
    return dequantize_by_threshold(x, scale, top, axis)
