"""Rebuilding a marked graph so that each integer op is one unit: its own DQ on every input, the op, and a Q.

That includes the ops that only move values, which training has no need to quantize again. What depends on no input is
computed on the way.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qatkit.deploy import exact, standard_ops
from qatkit.deploy.frozen import FrozenActivation
from qatkit.deploy.program.markers import Markers
from qatkit.deploy.standard_ops import Affine, Weight
from qatkit.formats.tensor import QuantizedTensor

aten, _MARKED = torch.ops.aten, torch.ops.qatkit.marked.default

_NEXT_TO_NOTHING = 1e-30
_MOVES = frozenset({
    "view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "split",
    "split_with_sizes", "unbind", "max_pool1d", "max_pool2d", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle",
    "upsample_nearest2d", "pad", "constant_pad_nd",
})  # fmt: skip
_WITH_NUMBER: dict[str, Callable[[Any, Any], Any]] = {
    "add": aten.add.Tensor,
    "sub": aten.sub.Tensor,
    "rsub": lambda x, number: aten.sub.Tensor(number, x),
    "mul": aten.mul.Tensor,
    "div": aten.mul.Tensor,
}


class Dialect(NamedTuple):
    """How a converter wants its graph.

    Attributes:
        float_constants: whether a weight comes as floats behind a Q, rather than as codes.
        numbers: whether arithmetic with a plain number runs on codes.
        float_moves: the ops that move values and have no integer kernel.
        transposed: whether it keeps a transposed convolution integer.
        flat_softmax: whether a softmax stays integer only over the rows of a matrix.
        eager: the ops that it makes integer unasked, on a grid of its own choice. So it does with layers.
    """

    float_constants: bool = False
    numbers: bool = False
    float_moves: frozenset[str] = frozenset()
    transposed: bool = True
    flat_softmax: bool = False
    eager: frozenset[str] = frozenset()


class _Coded:
    """A tensor as its codes. Each op that takes it gets it dequantized anew. A constant also has its ``values``."""

    def __init__(self, codes: Any, grid: Affine, values: Tensor | None = None) -> None:
        self.codes, self.grid, self.values = codes, grid, values


class _Rebuilder(fx.Interpreter):
    """Values are real tensors, proxies for the nodes of the new graph, or ``_Coded``.

    Attributes:
        shown: by the index of a use, its value in the new graph.
    """

    def __init__(self, marked: fx.GraphModule, markers: Markers, dialect: Dialect) -> None:
        super().__init__(marked)
        self.markers, self.dialect, self.root, self.new = markers, dialect, nn.Module(), fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.new)
        self.shown: dict[int, Any] = {}
        self.grids: dict[int, Any] = {i: Affine.of(use.grid) for i, use in markers.activations.items() if use.constant}
        self.stored: dict[int, tuple[Tensor, str]] = {}

    def constant(self, tensor: Tensor) -> Any:
        if id(tensor) not in self.stored:
            self.stored[id(tensor)] = tensor, f"constant{len(self.stored)}"
            self.root.register_buffer(self.stored[id(tensor)][1], tensor.detach().contiguous())
        return fx.Proxy(self.new.get_attr(self.stored[id(tensor)][1]), self.tracer)

    def plain(self, value: Any) -> Any:
        if isinstance(value, _Coded):
            return value.grid.dequantize(value.codes)
        return self.constant(value) if isinstance(value, Tensor) else value

    def off_grid(self, value: Any) -> Any:
        """Hide a tensor's grid from the converter, behind a sum that changes no level but zero, and that by nothing."""
        return aten.add.Tensor(self.plain(value), _NEXT_TO_NOTHING) if isinstance(value, _Coded) else self.plain(value)

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return fx.Proxy(self.new.placeholder(f"input{len(self.new.nodes)}"), self.tracer)
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name == "marked":
            return getattr(self, args[1])(args[0], args[2])
        if name.startswith("_assert") or name.startswith("sym_constrain"):
            return None
        given: list[Any] = []
        fx.node.map_aggregate((args, kwargs), given.append)
        is_known = node.target is operator.getitem and not isinstance(args[0], fx.Proxy)
        if is_known or not any(isinstance(value, fx.Proxy | _Coded) for value in given):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if name in ("clone", "alias", "detach") or (name in ("copy", "_to_copy") and _changes_nothing(node)):
            return args[name == "copy"]
        # Without its clone, a tensor may not be one that can be viewed.
        target: Any = (
            aten.reshape.default if name in ("view", "_unsafe_view") and isinstance(args[1], list) else node.target
        )
        if isinstance(args[0], _Coded) and (result := self.on_codes(node, name, target, args, kwargs)) is not None:
            return result
        if name in _WITH_NUMBER:
            args = [self.with_rank(value, _value(node)) for value in args]
        is_float_layer = name.startswith(("conv", "linear", "addmm", "matmul")) and any(
            isinstance(v, Tensor) for v in args[1:2]
        )
        is_planned = self.grid_after(node) and not any(isinstance(value, fx.Proxy) for value in given)
        is_at_risk = self.dialect.eager and (is_float_layer or (name in self.dialect.eager and not is_planned))
        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), self.off_grid if is_at_risk else self.plain)
        result = self.tracer.create_proxy("call_function", target, args, kwargs)
        # It would also round the input of a blend on the grid of its result.
        return (
            aten.add.Tensor(result, _NEXT_TO_NOTHING)
            if is_at_risk and name.endswith(("pool2d", "linear2d"))
            else result
        )

    def on_codes(self, node: fx.Node, name: str, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return what an op on a quantized tensor becomes, or None if it stays as it is."""
        x, shape, grid = args[0], _value(node.args[0]).shape, self.grid_after(node)
        fills = name in ("pad", "constant_pad_nd") and any(isinstance(v, int | float) and v for v in args[2:])
        if name in _MOVES and name not in self.dialect.float_moves and not fills and target is not aten.view.dtype:
            result, value = target(self.plain(x), *args[1:], **kwargs), node.meta["val"]
            if isinstance(value, Tensor):
                return _Coded(x.grid.quantize(result), x.grid)
            return [_Coded(x.grid.quantize(result[index]), x.grid) for index in range(len(value))]
        if name == "_native_batch_norm_legit_no_training" and all(map(self.grid_after, node.users)):
            return (self.batch_norm(x, shape, *args[1:5], args[6], next(iter(node.users))),)
        if grid is None:
            return None
        if name == "conv_transpose2d" and not self.dialect.transposed and node.args[1].target is _MARKED:  # type: ignore[union-attr]
            return self.transposed(node, *args, **kwargs)
        if (
            name in _WITH_NUMBER
            and self.dialect.numbers
            and isinstance(args[1], int | float)
            and not (kwargs or args[2:])
        ):
            code, scale = exact.of_number(1 / args[1] if name == "div" else args[1])
            number = self.coded(torch.full([1] * len(shape), code * scale), Affine(scale, 0, -128, 127, torch.int8))
            return _WITH_NUMBER[name](self.plain(x), self.plain(number))
        if name == "softmax" and self.dialect.flat_softmax:
            axis, last = args[1] % len(shape), len(shape) - 1
            rows = x if axis == last else self.moved(x, aten.transpose.int, axis, last)
            y = _Coded(grid.quantize(aten.softmax.int(self.plain(self.reshaped(rows, [-1, shape[axis]])), -1)), grid)
            y = self.reshaped(y, [shape[{axis: last, last: axis}.get(i, i)] for i in range(len(shape))])
            return y if axis == last else self.moved(y, aten.transpose.int, axis, last)
        over_image = name == "mean" and args[1:] and args[1] and len(shape) == 4 and {a % 4 for a in args[1]} == {2, 3}
        if over_image or (name == "adaptive_avg_pool2d" and list(args[1]) == [1, 1] and len(shape) == 4):
            means = _Coded(grid.quantize(aten.mean.dim(self.plain(x), [2, 3], True)), grid)
            return means if node.meta["val"].dim() == 4 else self.reshaped(means, [-1, shape[1]])
        return None

    def with_rank(self, value: Any, result: Tensor) -> Any:
        """A constant with fewer axes would keep a converter from moving the channels last."""
        if not isinstance(value, _Coded) or value.values is None:
            return value
        return self.coded(value.values[(None,) * (result.dim() - value.values.dim())], value.grid)

    def reshaped(self, x: _Coded, shape: Any) -> _Coded:
        return self.moved(x, aten.reshape.default, [size if isinstance(size, int) else -1 for size in shape])

    def batch_norm(
        self, x: _Coded, shape: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float, result: fx.Node
    ) -> Any:
        gain, offset = exact.of_batch_norm(weight, bias, mean, variance, eps, x.grid.scale)
        image = x if len(shape) == 4 else self.reshaped(x, [*shape[:2], shape[2:].numel(), 1])
        y = aten.conv2d.default(
            self.plain(image), self.dequantized(gain), self.constant(offset), [1, 1], [0, 0], [1, 1], shape[1]
        )
        if len(shape) == 4:
            return y
        use, grid = self.use_after(result), self.grid_after(result)
        assert use and grid
        return self.reshaped(_Coded(grid.quantize(y, use.clip), grid), shape)

    def transposed(
        self, node: Any, x: _Coded, _: Any, bias: Any = None, stride: Any = (1, 1), padding: Any = (0, 0), *rest: Any
    ) -> _Coded:
        """Compute each place within a stride as more channels, and interleave those. No step has over four axes."""
        use, weight = self.use_after(node), exact.of_transposed(self.markers.weights[node.args[1].args[2]], stride)
        grid = self.grid_after(node)
        assert use and grid
        (batch, channels, *wanted), sizes, kernel = (
            _value(node).shape,
            _value(node.args[0]).shape[2:],
            weight.codes.shape[2:],
        )
        # With output_padding, the result may reach beyond the last window.
        more = [
            int(p + n > (size + k - 1) * s)
            for p, n, size, k, s in zip(padding, wanted, sizes, kernel, stride, strict=True)
        ]
        margins = [k - 1 + extra for k, extra in zip(kernel, more, strict=True)]
        height, width = (size + 2 * margin - k + 1 for size, margin, k in zip(sizes, margins, kernel, strict=True))
        bias = None if bias is None else self.constant(bias.repeat(stride[0] * stride[1]))
        y = _Coded(
            grid.quantize(
                aten.conv2d.default(self.plain(x), self.dequantized(weight), bias, [1, 1], margins), use.clip
            ),
            grid,
        )
        y = self.reshaped(self.moved(y, aten.permute.default, [0, 2, 3, 1]), [batch * height, width, stride[0], -1])
        y = self.reshaped(self.moved(y, aten.permute.default, [0, 2, 1, 3]), [batch, height * stride[0], -1, channels])
        for axis, (pad, extra, step, size) in enumerate(zip(padding, more, stride, wanted, strict=True), 1):
            y = self.moved(y, aten.slice.Tensor, axis, pad + extra * step, pad + extra * step + size)
        return self.moved(y, aten.permute.default, [0, 3, 1, 2])

    def moved(self, x: _Coded, op: Any, *args: Any) -> _Coded:
        return _Coded(x.grid.quantize(op(self.plain(x), *args)), x.grid)

    def use_after(self, node: fx.Node) -> FrozenActivation | None:
        """Return the activation that a result becomes, if nothing else reads it."""
        users = [user for user in node.users if not (user.target is aten.copy.default and user.args[0] is node)]
        if len(users) != 1 or users[0].target is not _MARKED or users[0].args[1] != "activation":
            return None
        return self.markers.activations[users[0].args[2]]  # type: ignore[index]

    def grid_after(self, node: fx.Node) -> Affine | None:
        return Affine.of(use.grid) if (use := self.use_after(node)) and use.constant else None

    def coded(self, x: Any, grid: Affine, clip: Any = None) -> _Coded:
        if not isinstance(x, Tensor):
            return _Coded(grid.quantize(self.plain(x), clip), grid)
        codes = grid.quantize(x, clip)
        values = grid.dequantize(codes)
        return _Coded(
            grid.quantize(self.constant(values)) if self.dialect.float_constants else self.constant(codes), grid, values
        )

    def dequantized(self, weight: QuantizedTensor) -> Any:
        floats = self.dialect.float_constants
        stored, zero = Weight.of(weight), torch.zeros_like(weight.scale, dtype=torch.int64)
        codes = self.constant(weight.dequantize() if floats else weight.codes)
        if stored.whole is None:
            weight = weight._replace(scale=self.constant(weight.scale), zero_point=self.constant(zero))
        return stored._replace(tensor=weight._replace(codes=codes)).dequantize(from_floats=floats)

    # The three roles of a marker.

    def activation(self, x: Any, index: int) -> Any:
        use = self.markers.activations[index]
        if not use.constant:
            return standard_ops.per_token(self.plain(x), None)
        grid = self.grids[index]
        is_there = isinstance(x, _Coded) and x.grid == grid and use.clip is None
        result = x if is_there else self.coded(x, grid, use.clip)
        if not isinstance(x, Tensor):
            self.shown[index] = result
        return result

    def weight(self, values: Tensor, index: int) -> Any:
        return self.dequantized(self.markers.weights[index])

    def result(self, x: Any, index: int) -> Any:
        self.shown[index] = x
        return x


def _value(node: Any) -> Tensor:
    return node.meta["val"]


def _changes_nothing(node: fx.Node) -> bool:
    source, result = _value(node.args[node.target is aten.copy.default]), _value(node)
    return source.dtype == result.dtype and str(source.shape) == str(result.shape)


class Program(NamedTuple):
    """A graph from a frozen model's input tensors to its outputs, and then to the ``taps``.

    Attributes:
        taps: for the index of a use, the place of its values among the graph's results.
    """

    module: fx.GraphModule
    taps: dict[int, int]


def rebuilt(marked: fx.GraphModule, markers: Markers, dialect: Dialect, *, tapped: bool) -> Program:
    rebuilder = _Rebuilder(marked, markers, dialect)
    with torch.no_grad():
        results = list(rebuilder.run(enable_io_processing=False))
    places: dict[int, int] = {}
    for value in rebuilder.shown.values() if tapped else ():
        if id(value) not in places:
            places[id(value)] = next((i for i, other in enumerate(results) if other is value), len(results))
            results += [value] * (places[id(value)] == len(results))
    rebuilder.new.output(tuple(rebuilder.plain(value).node for value in results))
    module = fx.GraphModule(rebuilder.root, rebuilder.new)
    module.graph.eliminate_dead_code()
    module.recompile()
    return Program(module.eval(), {index: places[id(value)] for index, value in rebuilder.shown.items() if tapped})
