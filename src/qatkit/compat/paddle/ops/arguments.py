"""Checks of the arguments that Paddle's ops and layers have in common."""

import math
from typing import Any

import torch
from torch import Tensor

from qatkit.compat.checks import FLOATS, check_tensor, has_readable_values
from qatkit.compat.paddle.ops.arithmetic import top_code
from qatkit.kernels import arithmetic_dtype
from qatkit.support.checks import check_integer, check_number
from qatkit.support.errors import QuantizationError

MAX_BITS = 16
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_codes(owner: str, name: str, x: Any) -> None:
    check_tensor(owner, name, x, dtypes=FLOATS + _INTEGERS)


def check_bits(owner: str, name: str, bits: Any) -> None:
    check_integer(owner, name, bits, 2, MAX_BITS)


def check_rate(owner: str, rate: Any) -> None:
    check_number(owner, "moving_rate", rate, 0, 1)


def check_positive_number(owner: str, name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise QuantizationError(f"{owner}: {name} must be a finite number above 0, not {value!r}")


def checked_top(owner: str, x: Any, bit_length: Any, round_type: Any) -> int:
    """Check what every quantizing op takes, and return the greatest code."""
    check_tensor(owner, "x", x)
    check_bits(owner, "bit_length", bit_length)
    check_integer(owner, "round_type", round_type, 0, 1)
    return top_code(bit_length)


def channels_along(owner: str, name: str, axis: Any, x: Tensor) -> int:
    """Return the length of ``x`` along the axis that the argument ``name`` gives."""
    check_integer(owner, name, axis, 0)
    if axis >= x.dim():
        raise QuantizationError(f"{owner}: {name}={axis} is no axis of x, whose shape is {tuple(x.shape)}")
    return x.shape[axis]


def check_state(
    owner: str, name: str, values: Any, x: Tensor, length: int = 1, *, integer: bool = False, read: bool = True
) -> None:
    """Check a vector of ``length`` thresholds or sums that goes with ``x``. A scalar serves for a vector of one.

    Without ``read`` the vector is about to be overwritten, and may hold anything.
    """
    check_tensor(owner, name, values, dtypes=_INTEGERS[-2:] if integer else FLOATS)
    if values.dim() > 1 or values.numel() != length:
        raise QuantizationError(f"{owner}: {name} must have shape ({length},), not {tuple(values.shape)}")
    if values.device != x.device and not x.is_meta:
        raise QuantizationError(f"{owner}: {name} is on {values.device} and x on {x.device}; move them together")
    # On an accelerator, looking at the values would stall every call.
    if read and values.is_cpu and has_readable_values(values) and not bool(((values >= 0) & values.isfinite()).all()):
        raise QuantizationError(f"{owner}: {name} must be finite and not negative")


def state_or_new(owner: str, name: str, values: Tensor | None, x: Tensor, initial: float, length: int = 1) -> Tensor:
    """Return the caller's state tensor, checked, or a new one that lasts for this call."""
    if values is None:
        return x.new_full((length,), initial, dtype=arithmetic_dtype(x))
    check_state(owner, name, values, x, length)
    return values
