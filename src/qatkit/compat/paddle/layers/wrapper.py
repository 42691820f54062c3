"""What the wrappers of layers with a weight have in common."""

from typing import Any, ClassVar

from torch import Tensor, nn

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.layers import builders
from qatkit.compat.paddle.layers.builders import Factory
from qatkit.quantizers.quantizer import KeepsPrecision
from qatkit.support.collectives import Ranks
from qatkit.support.errors import QuantizationError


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
        self.weight_pre_layer = builders.pre_layer(owner, "weight_pre_layer", weight_pre_layer)
        self.act_pre_layer = builders.pre_layer(owner, "act_pre_layer", act_pre_layer)
        axis = self._channel_axis
        channels = axis, self.weight.shape[axis], self._split_axis == axis
        self.weight_quantizer = builders.quantizer(
            owner, weight_quantize_type, weight_bits, moving_rate, weight_quant_layer, self._ranks, channels
        )
        input_ranks = self._ranks if self._split_axis == 1 else None
        self.input_quantizer = builders.quantizer(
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
