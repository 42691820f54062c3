"""Checks of the arguments that Paddle's ops and layers have in common."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qatkit.compat.checks import FLOATS, check_tensor, has_readable_values
from qatkit.compat.paddle.ops.arithmetic import top_code
from qatkit.kernels import arithmetic_dtype
from qatkit.support.checks import check_choice, check_integer, check_number
from qatkit.support.collectives import Ranks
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
    device = None if x.is_meta else x.device
    check_tensor(owner, name, values, dtypes=_INTEGERS[-2:] if integer else FLOATS, device=device)
    if values.dim() > 1 or values.numel() != length:
        raise QuantizationError(f"{owner}: {name} must have shape ({length},), not {tuple(values.shape)}")
    # On an accelerator, looking at the values would stall every call.
    if read and values.is_cpu and has_readable_values(values) and not bool(((values >= 0) & values.isfinite()).all()):
        raise QuantizationError(f"{owner}: {name} must be finite and not negative")


def state_or_new(owner: str, name: str, values: Tensor | None, x: Tensor, initial: float, length: int = 1) -> Tensor:
    """Return the caller's state tensor, checked, or a new one that lasts for this call."""
    if values is None:
        return x.new_full((length,), initial, dtype=arithmetic_dtype(x))
    check_state(owner, name, values, x, length)
    return values


def checked_ranks(owner: str, group: Any) -> Ranks:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise QuantizationError(f"{owner}: group must be None or a process group with this rank in it, not {group!r}")
    return Ranks(group)


def common_options(layer: object, name: Any, dtype: Any, reduce_type: Any, group: Any) -> dict[str, Any]:
    """Check what every hand-placed quantizer takes, and return it as the keywords of the layer's base class."""
    owner, dtype_name = type(layer).__name__, str(dtype).removeprefix("torch.")
    ranks = checked_ranks(owner, group)
    if reduce_type is not None:
        check_choice(owner, "reduce_type", reduce_type, ("max",))
    check_choice(owner, "dtype", dtype_name, ("float16", "bfloat16", "float32", "float64"))
    if name is not None and not isinstance(name, str):
        raise QuantizationError(f"{owner}: name must be a string or None, not {name!r}; pass the others by keyword")
    # State that is narrower than float32 would change the results.
    state_dtype = torch.float64 if dtype_name == "float64" else torch.float32
    return {"ranks": None if reduce_type is None else ranks, "dtype": state_dtype, "name": name}


def check_channels(owner: str, x: Tensor, axis: int, channels: int | None) -> None:
    if not -x.dim() <= axis < x.dim():
        raise QuantizationError(f"{owner}: quant_axis={axis} is no axis of x, whose shape is {tuple(x.shape)}")
    if channels is not None and x.shape[axis] != channels:
        raise QuantizationError(f"{owner}: channel_num is {channels}, but x has {x.shape[axis]} along axis {axis}")


def check_device(owner: str, x: Tensor, state: Tensor) -> None:
    if x.device != state.device and not x.is_meta:
        raise QuantizationError(f"{owner}: x is on {x.device} and the layer on {state.device}; move them together")
