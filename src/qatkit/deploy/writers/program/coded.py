"""Building a graph in which quantized tensors are passed around as their codes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qatkit.deploy.writers.standard_ops import AffineArguments, StandardWeight
from qatkit.formats.tensor import QuantizedTensor
from qatkit.quantizers.quantizer import Clip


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
    """

    float_constants: bool = False
    substitutes: frozenset[str] = frozenset()
    float_moves: frozenset[str] = frozenset()
    eager: frozenset[str] = frozenset()


@dataclass(eq=False)
class Coded:
    """Each op that takes it gets it dequantized anew. It has been through ``clip``, and a constant has ``values``."""

    codes: Any
    grid: AffineArguments
    clip: Clip = None
    values: Tensor | None = None


class FxBuilder:
    """Its values are real tensors, proxies for the graph's nodes, or ``Coded``."""

    def __init__(self, dialect: ConverterDialect) -> None:
        self.dialect, self.root, self.graph = dialect, nn.Module(), fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._stored: dict[int, tuple[Tensor, str]] = {}

    def operand(self, value: Any) -> Any:
        """Return a value as an op takes it."""
        if isinstance(value, Coded):
            return value.grid.dequantize(value.codes)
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
        return self.moved(x, torch.ops.aten.reshape.default, [size if isinstance(size, int) else -1 for size in shape])

    def weight(self, weight: QuantizedTensor) -> Any:
        floats, stored = self.dialect.float_constants, StandardWeight.of(weight)
        weight = weight._replace(codes=self.operand(weight.dequantize() if floats else weight.codes))
        if stored.whole is None:
            zeros = torch.zeros_like(weight.scale, dtype=torch.int64)
            weight = weight._replace(scale=self.operand(weight.scale), zero_point=self.operand(zeros))
        return stored._replace(tensor=weight).dequantize(from_floats=floats)

    def module(self, results: list[Any]) -> fx.GraphModule:
        self.graph.output(tuple(self.operand(value).node for value in results))
        module = fx.GraphModule(self.root, self.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module.eval()
