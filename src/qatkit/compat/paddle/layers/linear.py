"""The quantized matrix products."""

from torch import Tensor, nn

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.layers.wrapper import Factory, WeightedWrapper, make_pre_layer, make_quantizer
from qatkit.support.checks import check_bool
from qatkit.support.errors import QuantizationError


class QuantizedLinear(WeightedWrapper):
    """A ``torch.nn.Linear`` with a quantized input and weight. Channels are the output features."""

    _wraps = nn.Linear
    _settings = ("in_features", "out_features")

    in_features: int
    out_features: int

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(*self._operands(x, -1, self.in_features), self.bias)


class QuantizedMatmul(nn.Module):
    """The product of two activations, each with a pre-layer and a quantizer of its own.

    It takes the arguments of the other wrappers, and ignores ``layer`` and those for the weight.
    """

    def __init__(
        self,
        layer: nn.Module | None = None,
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
        self.x_pre_layer, self.y_pre_layer = (make_pre_layer(owner, "act_pre_layer", act_pre_layer) for _ in "xy")
        self.x_quantizer, self.y_quantizer = (
            make_quantizer(owner, activation_quantize_type, activation_bits, moving_rate, act_quant_layer) for _ in "xy"
        )

    def forward(self, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
        """Return ``x @ y``. A transpose swaps the last two axes, and leaves a vector as it is."""
        owner = type(self).__name__
        x, y = self.x_pre_layer(x), self.y_pre_layer(y)
        for name, operand, transpose in (("x", x, transpose_x), ("y", y, transpose_y)):
            check_tensor(owner, name, operand)
            check_bool(owner, f"transpose_{name}", transpose)
        left, right = _turned(x, transpose_x).shape, _turned(y, transpose_y).shape
        batches = zip(reversed(left[:-2]), reversed(right[:-2]), strict=False)
        if not left or not right or left[-1] != right[-2:][0] or any(a != b and 1 not in (a, b) for a, b in batches):
            raise QuantizationError(
                f"{owner}: x and y can't be multiplied; after the transposes they are {tuple(left)} and {tuple(right)}"
            )
        return _turned(self.x_quantizer(x), transpose_x) @ _turned(self.y_quantizer(y), transpose_y)


def _turned(x: Tensor, transpose: bool) -> Tensor:
    return x.transpose(-1, -2) if transpose and x.dim() > 1 else x
