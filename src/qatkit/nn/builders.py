"""From a wrapper's arguments to the modules that a weight or an input goes through."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qatkit.checks import check_choice
from qatkit.collectives import Ranks
from qatkit.errors import QuantizationError
from qatkit.nn.fake_quant import FakeQuantAbsMax, FakeQuantChannelWiseAbsMax, FakeQuantMovingAverageAbsMax
from qatkit.nn.lsq import FakeQuantActLSQPlus, FakeQuantWeightLSQPlus, LearnedStepQuantizer
from qatkit.ops.paddle.arguments import check_bits, check_rate

Transform = Callable[[Tensor], Tensor]
Factory = Callable[[], Transform]

PER_TENSOR_TYPES = ("abs_max", "moving_average_abs_max", "lsq_weight", "lsq_act")
PER_CHANNEL_TYPES = ("channel_wise_abs_max", "channel_wise_lsq_weight")


def pre_layer(owner: str, name: str, factory: Factory | None) -> Transform:
    return nn.Identity() if factory is None else _call(owner, name, factory)


def activation_quantizer(
    owner: str, kind: str, bits: int, rate: float, factory: Factory | None, ranks: Ranks | None = None
) -> Transform:
    """Return the quantizer of an input, of which each of ``ranks`` holds a part."""
    check_choice(owner, "activation_quantize_type", kind, PER_TENSOR_TYPES)
    check_bits(owner, "activation_bits", bits)
    check_rate(owner, rate)
    if factory is not None:
        return _call(owner, "act_quant_layer", factory)
    return _per_tensor(kind, bits, rate, False, _pooling(ranks))


def weight_quantizer(
    owner: str,
    kind: str,
    bits: int,
    rate: float,
    factory: Factory | None,
    weight: Tensor,
    axis: int,
    ranks: Ranks | None = None,
    split_axis: int | None = None,
) -> Transform:
    """Return the quantizer of a weight that has its channels along ``axis`` and is split over ``ranks``."""
    check_choice(owner, "weight_quantize_type", kind, PER_TENSOR_TYPES + PER_CHANNEL_TYPES)
    check_bits(owner, "weight_bits", bits)
    check_rate(owner, rate)
    if factory is not None:
        return _call(owner, "weight_quant_layer", factory)
    if kind in PER_TENSOR_TYPES:
        return _per_tensor(kind, bits, rate, True, _pooling(ranks))
    # Where each rank has whole channels of its own, there is nothing to agree on.
    channels, pooling = weight.shape[axis], _pooling(None if split_axis == axis else ranks)
    if kind == "channel_wise_abs_max":
        return FakeQuantChannelWiseAbsMax(None, channels, bits, axis, quant_on_weight=True, **pooling)
    learned: LearnedStepQuantizer = FakeQuantWeightLSQPlus(
        bits, per_channel=True, channel_num=channels, quant_linear=axis == 1, **pooling
    )
    if split_axis == axis:
        learned.channel_ranks = ranks
    return learned


def _per_tensor(kind: str, bits: int, rate: float, on_weight: bool, pooling: dict[str, Any]) -> nn.Module:
    if kind == "abs_max":
        return FakeQuantAbsMax(quant_bits=bits, quant_on_weight=on_weight, **pooling)
    if kind == "moving_average_abs_max":
        return FakeQuantMovingAverageAbsMax(moving_rate=rate, quant_bits=bits, **pooling)
    if kind == "lsq_weight":
        return FakeQuantWeightLSQPlus(bits, **pooling)
    return FakeQuantActLSQPlus(bits, symmetric=True, **pooling)


def _pooling(ranks: Ranks | None) -> dict[str, Any]:
    return {} if ranks is None else {"reduce_type": "max", "group": ranks.group}


def _call(owner: str, name: str, factory: Factory) -> Transform:
    made = None if isinstance(factory, nn.Module) or not callable(factory) else factory()
    if not callable(made):
        raise QuantizationError(
            f"{owner}: {name} must take no arguments and return a module, as a class or a lambda does; got {factory!r}"
        )
    return made
