"""Quantized linear layers whose weight is split evenly over the ranks of a model-parallel group.

Each wraps a ``torch.nn.Linear`` that holds this rank's shard. Together the ranks compute what one ``QuantizedLinear``
of the whole weight does. ``group=None`` means all ranks; with a single process no collective runs.
"""

import torch.distributed as dist
from torch import Tensor, nn

from qatkit.compat.paddle.layers.linear import QuantizedLinear
from qatkit.compat.paddle.layers.wrapper import Factory
from qatkit.compat.paddle.ops.arguments import checked_ranks
from qatkit.support.checks import check_bool
from qatkit.support.collectives import Ranks
from qatkit.support.errors import QuantizationError


class _ParallelLinear(QuantizedLinear):
    _ranks: Ranks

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
        *,
        group: "dist.ProcessGroup | None" = None,
        gather_output: bool = True,
        input_is_parallel: bool = False,
    ) -> None:
        owner = type(self).__name__
        for name, factory in (("weight_quant_layer", weight_quant_layer), ("act_quant_layer", act_quant_layer)):
            if factory is not None:
                raise QuantizationError(f"{owner}: {name} must be None; ranks can't agree on a custom layer's scale")
        check_bool(owner, "gather_output", gather_output)
        check_bool(owner, "input_is_parallel", input_is_parallel)
        if self._split_axis == 0 and input_is_parallel:
            raise QuantizationError(f"{owner}: input_is_parallel must be False; every rank needs the whole input")
        if self._split_axis == 1 and not gather_output:
            raise QuantizationError(f"{owner}: gather_output must be True; every rank gets the whole output")
        self._ranks = checked_ranks(owner, group)
        super().__init__(
            layer,
            weight_bits,
            activation_bits,
            moving_rate,
            weight_quantize_type,
            activation_quantize_type,
            weight_pre_layer,
            act_pre_layer,
        )
        self.gather_output, self.input_is_parallel = gather_output, input_is_parallel


class QuantizedColumnParallelLinear(_ParallelLinear):
    """Each rank holds a slice of the output features: a weight of [out / n, in] and the matching part of the bias.

    With ``gather_output`` every rank returns the whole output, and otherwise its own slice.
    """

    _split_axis = 0

    def forward(self, x: Tensor) -> Tensor:
        x, weight = self._operands(x, -1, self.in_features)
        # The ranks' gradients add up behind the quantizer, so a learned step or pre-layer gets the whole gradient too.
        y = nn.functional.linear(self._ranks.copy(x), weight, self.bias)
        return self._ranks.gather(y) if self.gather_output else y


class QuantizedRowParallelLinear(_ParallelLinear):
    """Each rank holds a slice of the input features: a weight of [out, in / n], and the whole bias.

    With ``input_is_parallel`` every rank is given its own slice of the input, and otherwise all of it.
    """

    _split_axis = 1

    def forward(self, x: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return super().forward(x)
        if not self.input_is_parallel:
            self._check_input(x, -1, self.in_features * self._ranks.size)
            x = self._ranks.split(x)
        y = self._ranks.sum(nn.functional.linear(*self._operands(x, -1, self.in_features)))
        return y if self.bias is None else y + self.bias.to(y.dtype)
