"""What the wrappers of layers with a weight have in common, and the modules that their arguments choose."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.layers.fake_quant import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
)
from qatkit.compat.paddle.layers.lsq import FakeQuantActLSQPlus, FakeQuantWeightLSQPlus
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate
from qatkit.quantizers.quantizer import KeepsPrecision
from qatkit.support.checks import check_choice
from qatkit.support.collectives import Ranks
from qatkit.support.errors import QuantizationError

Transform = Callable[[Tensor], Tensor]
Factory = Callable[[], Transform]
Channels = tuple[int, int, bool]  # A weight's channel axis, its length, and whether the ranks split that axis.

PER_TENSOR_TYPES = ("abs_max", "moving_average_abs_max", "lsq_weight", "lsq_act")
PER_CHANNEL_TYPES = ("channel_wise_abs_max", "channel_wise_lsq_weight")


class WeightedWrapper(nn.Module):
    """Runs a layer's operation on a quantized input and a quantized weight. Bias and output stay in float.

    The wrapper holds the layer's own ``weight`` and ``bias``, under those names.

    Args:
        weight_quantize_type: ``abs_max``, ``moving_average_abs_max``, ``channel_wise_abs_max``, ``lsq_weight``,
            ``channel_wise_lsq_weight`` or ``lsq_act``.
        activation_quantize_type: any of those that is not channel-wise.
        weight_pre_layer: a factory, called with no arguments, of a module that runs before ``weight_quantizer``.
        act_pre_layer: the same for ``input_quantizer``.
        weight_quant_layer: a factory of the module to use as ``weight_quantizer``.
        act_quant_layer: the same for ``input_quantizer``.
    """

    _wraps: ClassVar[type[nn.Module]]
    _settings: ClassVar[tuple[str, ...]]  # The attributes that are taken over from the layer.
    _channel_axis: ClassVar[int] = 0
    _split_axis: ClassVar[int | None] = None  # The axis of the weight that tensor parallelism cuts.
    _ranks: Ranks | None = None

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        layer: nn.Module,
        weight_bits: int = 8,
        activation_bits: int = 8,
        moving_rate: float = 0.9,
        weight_quantize_type: str = "abs_max",
        activation_quantize_type: str = "abs_max",
        weight_pre_layer: Factory | None = None,
        act_pre_layer: Factory | None = None,
        weight_quant_layer: Factory | None = None,
        act_quant_layer: Factory | None = None,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        self._adopt(layer)
        self.weight_pre_layer = make_pre_layer(owner, "weight_pre_layer", weight_pre_layer)
        self.act_pre_layer = make_pre_layer(owner, "act_pre_layer", act_pre_layer)
        axis = self._channel_axis
        channels = axis, self.weight.shape[axis], self._split_axis == axis
        self.weight_quantizer = make_quantizer(
            owner, weight_quantize_type, weight_bits, moving_rate, weight_quant_layer, self._ranks, channels
        )
        input_ranks = self._ranks if self._split_axis == 1 else None
        self.input_quantizer = make_quantizer(
            owner, activation_quantize_type, activation_bits, moving_rate, act_quant_layer, input_ranks
        )
        for quantizer in (self.weight_quantizer, self.input_quantizer):
            if isinstance(quantizer, KeepsPrecision):
                quantizer.to(self.weight.device)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)

    def _adopt(self, layer: Any) -> None:
        owner = type(self).__name__
        if not isinstance(layer, self._wraps):
            raise QuantizationError(
                f"{owner}: layer must be a torch.nn.{self._wraps.__name__}, not {type(layer).__name__}"
            )
        if not isinstance(layer.weight, nn.Parameter) or nn.parameter.is_lazy(layer.weight):
            raise QuantizationError(
                f"{owner}: layer.weight must be an initialized parameter; run a lazy layer once, and move a "
                "parametrization into weight_pre_layer"
            )
        for name in ("weight", "bias"):
            self.register_parameter(name, getattr(layer, name))
        for name in self._settings:
            setattr(self, name, getattr(layer, name))

    def _check_input(self, x: Tensor, axis: int, length: int) -> None:
        """Refuse an input before it reaches any state. ``axis`` counts from the end."""
        owner = type(self).__name__
        check_tensor(owner, "x", x)
        if x.dim() < -axis or x.shape[axis] != length:
            raise QuantizationError(f"{owner}: x must have {length} along axis {axis}, not shape {tuple(x.shape)}")

    def _operands(self, x: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
        """Return the quantized input and weight. The pre-layer may reshape, so the input is checked after it."""
        x = self.act_pre_layer(x)
        self._check_input(x, axis, length)
        return self.input_quantizer(x), self.weight_quantizer(self.weight_pre_layer(self.weight))


def make_pre_layer(owner: str, name: str, factory: Factory | None) -> Transform:
    return nn.Identity() if factory is None else _call(owner, name, factory)


def make_quantizer(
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
