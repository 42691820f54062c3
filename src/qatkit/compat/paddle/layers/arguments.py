"""Checks of the arguments that the hand-placed quantizers have in common."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qatkit.support.checks import check_choice
from qatkit.support.collectives import Ranks
from qatkit.support.errors import QuantizationError

_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


def state_dtype(owner: str, dtype: str | torch.dtype) -> torch.dtype:
    """Return the type of a layer's state. It is never narrower than float32, which would change the results."""
    name = str(dtype).removeprefix("torch.")
    check_choice(owner, "dtype", name, _FLOAT_NAMES)
    return torch.float64 if name == "float64" else torch.float32


def checked_name(owner: str, name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise QuantizationError(f"{owner}: name must be a string or None, not {name!r}; pass the others by keyword")
    return name


def checked_ranks(owner: str, group: Any) -> Ranks:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise QuantizationError(f"{owner}: group must be None or a process group with this rank in it, not {group!r}")
    return Ranks(group)


def reducing_ranks(owner: str, reduce_type: str | None, group: Any) -> Ranks | None:
    """Return the ranks that pool their statistics, or None if each keeps its own."""
    ranks = checked_ranks(owner, group)
    if reduce_type is None:
        return None
    check_choice(owner, "reduce_type", reduce_type, ("max",))
    return ranks


def common_options(layer: object, name: Any, dtype: Any, reduce_type: Any, group: Any) -> dict[str, Any]:
    """Check what every hand-placed quantizer takes, and return it as the keywords of the layer's base class."""
    owner = type(layer).__name__
    ranks = reducing_ranks(owner, reduce_type, group)
    return {"ranks": ranks, "dtype": state_dtype(owner, dtype), "name": checked_name(owner, name)}


def check_channels(owner: str, x: Tensor, axis: int, channels: int | None) -> None:
    if not -x.dim() <= axis < x.dim():
        raise QuantizationError(f"{owner}: quant_axis={axis} is no axis of x, whose shape is {tuple(x.shape)}")
    if channels is not None and x.shape[axis] != channels:
        raise QuantizationError(f"{owner}: channel_num is {channels}, but x has {x.shape[axis]} along axis {axis}")


def check_device(owner: str, x: Tensor, state: Tensor) -> None:
    if x.device != state.device and not x.is_meta:
        raise QuantizationError(f"{owner}: x is on {x.device} and the layer on {state.device}; move them together")
