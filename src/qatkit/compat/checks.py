"""Argument checks. Each takes the operator's name and the argument's, and puts both in its error."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.dispatch import has_memory, is_traced
from qatkit.support.errors import QuantizationError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_float(owner: str, name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, float) or not low <= value <= high:
        raise QuantizationError(f"{owner}: {name} must be a float from {float(low)} to {float(high)}, not {value!r}")


def check_positive(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, float) or not 0 < value < math.inf:
        raise QuantizationError(f"{owner}: {name} must be a finite float above 0, not {value!r}")


def check_tensor(
    owner: str,
    name: str,
    value: Any,
    *,
    shape: Sequence[int] | None = None,
    min_rank: int = 0,
    dtypes: Sequence[torch.dtype] | None = FLOATS,
    device: torch.device | None = None,
) -> None:
    """Check a dense tensor. ``shape``, ``dtypes`` and ``device`` are not checked where they are None."""
    if not isinstance(value, Tensor):
        raise QuantizationError(f"{owner}: {name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise QuantizationError(f"{owner}: {name} must be a dense tensor")
    if dtypes is not None and value.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise QuantizationError(f"{owner}: {name} must have dtype {wanted}, not {value.dtype}")
    if value.dim() < min_rank:
        raise QuantizationError(f"{owner}: {name} must have rank {min_rank} or more, not shape {list(value.shape)}")
    if shape is not None and value.shape != tuple(shape):
        raise QuantizationError(f"{owner}: {name} must have shape {list(shape)}, not {list(value.shape)}")
    if device is not None and value.device != device:
        raise QuantizationError(f"{owner}: {name} must be on {device} like the other inputs, not on {value.device}")


def has_readable_values(tensor: Tensor) -> bool:
    """Whether Python may look at the values: they exist, and no compiler or tracer is recording."""
    return not is_traced() and not tensor.is_meta and has_memory(tensor)


def check_ordered(owner: str, low_name: str, low: Tensor, high_name: str, high: Tensor) -> None:
    """Refuse a range whose two ends are the wrong way round, provided that their values can be read."""
    if has_readable_values(low) and has_readable_values(high) and (crossed := low > high).any():
        first = low[crossed][0].item(), high[crossed][0].item()
        raise QuantizationError(f"{owner}: {low_name} must not be above {high_name}, but {first[0]:g} > {first[1]:g}")
