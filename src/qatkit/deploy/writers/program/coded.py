"""Building a graph in which quantized tensors are passed around as their codes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qatkit.deploy.writers.standard_ops import AffineArguments, StandardWeight, per_token
from qatkit.formats.tensor import QuantizedTensor
from qatkit.quantizers.quantizer import Clip

aten = torch.ops.aten

_NIBBLES = torch.cartesian_prod(*[torch.arange(-8.0, 8.0)] * 2).flip(1)
"""The two codes that each byte stands for, as XNNPACK packs them."""


def laid_out(x: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Return ``x`` with the usual strides. ``contiguous`` keeps any on an axis of length 1, and tracers go by those."""
    usual = torch.empty(x.shape, device="meta", memory_format=layout).stride()
    return x if x.stride() == usual else x.clone(memory_format=layout)


class ConverterDialect(NamedTuple):
    """How a converter wants its graph. Ops go by their names in ATen.

    Attributes:
        float_constants: whether a weight comes as floats behind a Q, rather than as codes.
        substitutes: the ops that it keeps integer only in the form that ``substitutes.py`` gives them.
        float_moves: the ops that move values and have no integer kernel.
        eager: the ops that it makes integer unasked, on a grid of its own choice.
        builder: a subclass of ``FxBuilder``, if it needs one.
    """

    float_constants: bool = False
    substitutes: frozenset[str] = frozenset()
    float_moves: frozenset[str] = frozenset()
    eager: frozenset[str] = frozenset()
    builder: "type[FxBuilder] | None" = None


@dataclass(eq=False)
class Coded:
    """Each op that takes it gets it dequantized anew. It has been through ``clip``, and a constant has ``values``."""

    codes: Any
    grid: AffineArguments
    clip: Clip = None
    values: Tensor | None = None


@dataclass(eq=False)
class Weight:
    """It enters the graph only with the op that takes it, which decides in what form."""

    tensor: QuantizedTensor


def fits_nibbles(weight: QuantizedTensor) -> bool:
    """A folded batch norm with a negative gain may have turned -8 into 8."""
    return weight.bits <= 4 and weight.codes.shape[-1] % 2 == 0 and int(weight.codes.max()) < 8


class FxBuilder:
    """Its values are real tensors, proxies for the graph's nodes, ``Coded`` or ``Weight``."""

    def __init__(self, dialect: ConverterDialect) -> None:
        self.dialect, self.root, self.graph = dialect, nn.Module(), fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._stored: dict[int, tuple[Tensor, str]] = {}

    def operand(self, value: Any) -> Any:
        """Return a value as an op takes it."""
        if isinstance(value, Coded):
            return value.grid.dequantize(value.codes)
        if isinstance(value, Weight):
            return self.weight(value.tensor)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._stored:
            self._stored[id(value)] = value, f"constant{len(self._stored)}"
            self.root.register_buffer(self._stored[id(value)][1], laid_out(value.detach()))
        return fx.Proxy(self.graph.get_attr(self._stored[id(value)][1]), self.tracer)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", op, *fx.node.map_aggregate((args, kwargs), self.operand))

    def coded(self, x: Any, grid: AffineArguments, clip: Clip = None) -> Coded:
        if not isinstance(x, Tensor):
            return Coded(grid.quantize(self.operand(x), clip), grid, clip)
        values = grid.dequantize(codes := grid.quantize(x, clip))
        stored = grid.quantize(self.operand(values)) if self.dialect.float_constants else self.operand(codes)
        return Coded(stored, grid, clip, values)

    def moved(self, x: Coded, op: Any, *args: Any) -> Coded:
        return Coded(x.grid.quantize(self.call(op, x, *args)), x.grid, x.clip)

    def reshaped(self, x: Coded, shape: Any) -> Coded:
        return self.moved(x, aten.reshape.default, [size if isinstance(size, int) else -1 for size in shape])

    def weight(self, weight: QuantizedTensor) -> Any:
        floats, stored = self.dialect.float_constants, StandardWeight.of(weight)
        in_nibbles = not floats and weight.codes.dim() == 2 and stored.whole is None and fits_nibbles(weight)
        if stored.whole is None:
            weight = weight._replace(zero_point=torch.zeros_like(weight.scale, dtype=torch.int64))
        stored = stored._replace(tensor=weight, in_nibbles=in_nibbles)
        return stored.dequantize(from_floats=floats, operand=self.operand)

    def per_token(self, x: Any) -> Any:
        return per_token(self.operand(x), None)

    def linear_per_token(self, shape: Any, x: Any, weight: Weight, bias: Any = None) -> Any:
        """Return a layer's result, of this ``shape``, for an input that has been through ``per_token``."""
        return self.call(aten.linear.default, x, weight, bias)

    def lookup(self, shape: Any, table: QuantizedTensor, ids: Any) -> Any:
        """Read the codes and the scales of some rows with core ops, since an app may lack the quantized ones."""

        def rows(matrix: Tensor, indices: Any = ids) -> Any:
            return self.call(aten.embedding.default, matrix, indices)

        if fits_nibbles(table):
            nibbles = (table.codes + 8).to(torch.uint8)
            codes = rows(_NIBBLES, rows(nibbles[:, ::2] | nibbles[:, 1::2] << 4).int()).flatten(-2)
        else:
            codes = rows(table.codes).float()
        if table.groups.block is None:
            return codes * (float(table.scale) if table.groups.axis is None else rows(table.scale.unsqueeze(1)))
        scales = rows(table.scale.bfloat16()).float().unsqueeze(-1)
        return (codes.unflatten(-1, (-1, table.groups.block)) * scales).flatten(-2)

    def module(self, results: list[Any]) -> fx.GraphModule:
        self.graph.output(tuple(self.operand(value).node for value in results))
        module = fx.GraphModule(self.root, self.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module.eval()
