"""From a wrapper's arguments to the modules that a weight or an input goes through."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qatkit.compat.paddle.layers.fake_quant import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
)
from qatkit.compat.paddle.layers.lsq import FakeQuantActLSQPlus, FakeQuantWeightLSQPlus
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate
from qatkit.support.checks import check_choice
from qatkit.support.collectives import Ranks
from qatkit.support.errors import QuantizationError

Transform = Callable[[Tensor], Tensor]
Factory = Callable[[], Transform]
Channels = tuple[int, int, bool]  # A weight's channel axis, its length, and whether the ranks split that axis.

PER_TENSOR_TYPES = ("abs_max", "moving_average_abs_max", "lsq_weight", "lsq_act")
PER_CHANNEL_TYPES = ("channel_wise_abs_max", "channel_wise_lsq_weight")


def pre_layer(owner: str, name: str, factory: Factory | None) -> Transform:
    return nn.Identity() if factory is None else _call(owner, name, factory)


def quantizer(
    owner: str,
    kind: str,
    bits: int,
    rate: float,
    factory: Factory | None,
    ranks: Ranks | None = None,
    channels: Channels | None = None,
) -> Transform:
    """Return the quantizer of an input, or of a weight if it has ``channels``. Each of ``ranks`` holds a part of it."""
    role, short = ("activation", "act") if channels is None else ("weight", "weight")
    check_choice(owner, f"{role}_quantize_type", kind, PER_TENSOR_TYPES + (PER_CHANNEL_TYPES if channels else ()))
    check_bits(owner, f"{role}_bits", bits)
    check_rate(owner, rate)
    if factory is not None:
        return _call(owner, f"{short}_quant_layer", factory)
    if channels is not None and kind in PER_CHANNEL_TYPES:
        return _per_channel(kind, bits, channels, ranks)
    if kind == "abs_max":
        return FakeQuantAbsMax(quant_bits=bits, quant_on_weight=channels is not None, **_pooling(ranks))
    if kind == "moving_average_abs_max":
        return FakeQuantMovingAverageAbsMax(moving_rate=rate, quant_bits=bits, **_pooling(ranks))
    if kind == "lsq_weight":
        return FakeQuantWeightLSQPlus(bits, **_pooling(ranks))
    return FakeQuantActLSQPlus(bits, symmetric=True, **_pooling(ranks))


def _per_channel(kind: str, bits: int, channels: Channels, ranks: Ranks | None) -> nn.Module:
    axis, length, split = channels
    pooling = _pooling(None if split else ranks)  # Ranks with whole channels of their own have nothing to agree on.
    if kind == "channel_wise_abs_max":
        return FakeQuantChannelWiseAbsMax(None, length, bits, axis, quant_on_weight=True, **pooling)
    learned = FakeQuantWeightLSQPlus(bits, per_channel=True, channel_num=length, quant_linear=axis == 1, **pooling)
    learned.channel_ranks = ranks if split else None
    return learned


def _pooling(ranks: Ranks | None) -> dict[str, Any]:
    return {} if ranks is None else {"reduce_type": "max", "group": ranks.group}


def _call(owner: str, name: str, factory: Factory) -> Transform:
    made = None if isinstance(factory, nn.Module) or not callable(factory) else factory()
    if not callable(made):
        raise QuantizationError(
            f"{owner}: {name} must take no arguments and return a module, as a class or a lambda does; got {factory!r}"
        )
    return made
