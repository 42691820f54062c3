"""The quantized convolutions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qatkit.compat.paddle.layers.wrapper import WeightedWrapper
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import explicit_padding

_GEOMETRY = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")


class _Convolution(WeightedWrapper):
    in_channels: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    def _check_input(self, x: Tensor, axis: int, length: int) -> None:
        super()._check_input(x, axis, length)
        if x.dim() > 4:
            raise QuantizationError(f"{type(self).__name__}: x must have 3 or 4 axes, not shape {tuple(x.shape)}")


class QuantizedConv2D(_Convolution):
    """A ``torch.nn.Conv2d`` with a quantized input and weight. The input is padded after it is quantized."""

    _wraps = nn.Conv2d
    _settings = (*_GEOMETRY, "padding_mode")

    padding_mode: str

    def _adopt(self, layer: Any) -> None:
        super()._adopt(layer)
        self._reversed_padding_repeated_twice = explicit_padding(layer)

    def forward(self, x: Tensor) -> Tensor:
        x, weight = self._operands(x, -3, self.in_channels)
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), (0, 0)
        return nn.functional.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class QuantizedConv2DTranspose(_Convolution):
    """A ``torch.nn.ConvTranspose2d`` with a quantized input and weight.

    Channels lie along axis 1 of the weight, so the groups share their ``out_channels / groups`` scales.
    """

    _wraps = nn.ConvTranspose2d
    _settings = (*_GEOMETRY, "output_padding")
    _channel_axis = 1

    output_padding: tuple[int, int]

    def forward(self, x: Tensor, output_size: int | Sequence[int] | None = None) -> Tensor:
        """``output_size``, a height and width or a whole shape, takes the place of the layer's ``output_padding``."""
        x, weight = self._operands(x, -3, self.in_channels)
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        return nn.functional.conv_transpose2d(
            x, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _padding_for(self, x: Tensor, output_size: int | Sequence[int]) -> list[int]:
        sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
        geometry = zip(x.shape[-2:], self.stride, self.padding, self.dilation, self.kernel_size, strict=True)
        least = [(n - 1) * stride - 2 * pad + gap * (kernel - 1) + 1 for n, stride, pad, gap, kernel in geometry]
        if len(sizes) in (2, x.dim()) and not any(isinstance(size, float | str) for size in sizes):
            extra = [size - low for size, low in zip(sizes[-2:], least, strict=True)]
            if all(0 <= pad < stride for pad, stride in zip(extra, self.stride, strict=True)):
                return extra
        most = [low + stride - 1 for low, stride in zip(least, self.stride, strict=True)]
        raise QuantizationError(
            f"{type(self).__name__}: output_size must lie between {least} and {most} for this x, not {output_size!r}"
        )
