"""The wrappers that observe or quantize what a layer returns."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qatkit.compat.paddle.layers.fake_quant import FakeQuantMovingAverageAbsMax, MovingAverageAbsMaxScale
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate, common_options
from qatkit.support.errors import QuantizationError


class _OutputWrapper(nn.Module):
    output_quantizer: nn.Module

    def __init__(self, layer: Callable[..., Any] | None, rate: float, *options: Any) -> None:
        super().__init__()
        # The quantizer checks these too, but its message would name a class that the caller never wrote.
        owner = type(self).__name__
        if layer is not None and not callable(layer):
            raise QuantizationError(f"{owner}: layer must be a module, not {type(layer).__name__}")
        check_rate(owner, rate)
        common_options(self, *options)
        self.layer = nn.Identity() if layer is None else layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.layer(*args, **kwargs)
        return self.output_quantizer(output) if isinstance(output, Tensor) else output

    def _attach(self, quantizer: nn.Module) -> None:
        parameter = next(self.parameters(), None)
        self.output_quantizer = quantizer if parameter is None else quantizer.to(parameter.device)


class MAOutputScaleLayer(_OutputWrapper):
    """Runs ``layer`` and tracks its output's range in ``output_quantizer``. Lists, tuples and dicts go unobserved."""

    def __init__(
        self,
        layer: Callable[..., Any] | None = None,
        moving_rate: float = 0.9,
        name: str | None = None,
        dtype: str | torch.dtype = "float32",
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(layer, moving_rate, name, dtype, reduce_type, group)
        self._attach(MovingAverageAbsMaxScale(name, moving_rate, dtype, reduce_type, group=group))


class FakeQuantMAOutputScaleLayer(_OutputWrapper):
    """Runs ``layer`` and quantizes its output by the moving average. Lists, tuples and dicts pass untouched.

    ``weight_bits`` and any further arguments are ignored, so that it can be built like the other wrappers.
    """

    def __init__(
        self,
        layer: Callable[..., Any],
        weight_bits: int = 8,
        activation_bits: int = 8,
        moving_rate: float = 0.9,
        name: str | None = None,
        reduce_type: str | None = None,
        *args: Any,
        group: "dist.ProcessGroup | None" = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, moving_rate, name, "float32", reduce_type, group)
        check_bits(type(self).__name__, "activation_bits", activation_bits)
        self._attach(
            FakeQuantMovingAverageAbsMax(name, moving_rate, activation_bits, reduce_type=reduce_type, group=group)
        )
