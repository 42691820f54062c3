"""The graph for LiteRT's converter, which knows less than the runtime does. ``finishing.py`` makes up for that.

A *stand-in* is an op that the converter passes through unread. Tensors of 16 bits are shown to it as int8.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qatkit.deploy.writers.program.coded import Coded, ConverterDialect, FxBuilder, Weight
from qatkit.deploy.writers.standard_ops import AffineArguments
from qatkit.formats.tensor import QuantizedTensor
from qatkit.quantizers.quantizer import Clip

aten = torch.ops.aten

_RELUS = ((0.0, math.inf), (0.0, 6.0))


@torch.library.custom_op("qatkit::stand_in", mutates_args=())
def stand_in(x: Tensor, index: int, shape: list[int]) -> Tensor:
    return x.new_zeros(shape, dtype=torch.float32)


stand_in.register_fake(lambda x, index, shape: x.new_empty(shape, dtype=torch.float32))


class StandIn(NamedTuple):
    """A layer with its bias as ``values``, a lookup in the table ``weight``, or without a weight the ``values``."""

    kind: str
    weight: QuantizedTensor | None = None
    values: Tensor | None = None


class LiteRTBuilder(FxBuilder):
    """Its module has it as ``meta["builder"]``.

    Attributes:
        wide_scales: the scales by which the tensors of 16 bits are known.
    """

    def __init__(self, dialect: ConverterDialect) -> None:
        super().__init__(dialect)
        self.stand_ins: list[StandIn] = []
        self.wide_scales: set[float] = set()

    def _standing_in(self, meant: StandIn, x: Any, shape: Any) -> Any:
        self.stand_ins.append(meant)
        return self.call(torch.ops.qatkit.stand_in.default, x, len(self.stand_ins) - 1, list(shape))

    def per_token(self, x: Any) -> Any:
        """The layer's kernel quantizes its own input."""
        return self.operand(x)

    def linear_per_token(self, shape: Any, x: Any, weight: Weight, bias: Any = None) -> Any:
        is_plain = isinstance(bias, Tensor) and bias.shape == shape[-1:]
        y = self._standing_in(StandIn("linear", weight.tensor, bias if is_plain else None), x, shape)
        return y if is_plain or bias is None else self.call(aten.add.Tensor, y, bias)

    def lookup(self, shape: Any, table: QuantizedTensor, ids: Any) -> Any:
        ids = self.operand(ids.flatten().int())
        return self._standing_in(StandIn("lookup", table), ids, (shape[:-1].numel(), shape[-1])).reshape(shape)

    def coded(self, x: Any, grid: AffineArguments, clip: Clip = None) -> Coded:
        """The converter would drop a change of grid, and round 16-bit constants and the limits of clamps to 8 bits."""
        if isinstance(x, Coded) and x.grid != grid and clip not in _RELUS:
            one = self.coded(torch.ones(()), grid._replace(scale=1 / 127, zero_point=0))
            x = super().coded(self.call(aten.mul.Tensor, x, one), grid)
            if clip is None:
                return x
        if grid.dtype != torch.int16 or (clip in (None, *_RELUS) and not isinstance(x, Tensor)):
            return super().coded(x, grid, clip)
        if isinstance(x, Tensor):
            constant = super().coded(x, grid, clip)
            hidden = self._standing_in(StandIn("constant", values=constant.values), torch.zeros(1), x.shape)
            return dataclasses.replace(constant, codes=grid.quantize(hidden))
        y = x if isinstance(x, Coded) else super().coded(x, grid)
        for op, limit in zip((aten.maximum.default, aten.minimum.default), clip or (), strict=True):
            if math.isfinite(limit):
                y = self.moved(y, op, self.coded(torch.tensor(float(limit)), grid))
        return Coded(y.codes, grid, clip)

    def module(self, results: list[Any]) -> fx.GraphModule:
        module = super().module(results)
        for node in module.graph.nodes:
            if "quantize_per_tensor" in str(node.target) and node.args[-1] == torch.int16:
                self.wide_scales.add(node.args[1])
                node.args = (*node.args[:3], -128, 127, torch.int8)
        module.recompile()
        module.meta["builder"] = self
        return module
