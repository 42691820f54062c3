"""Replace the markers of a traced model by QuantizeLinear, DequantizeLinear and integer initializers."""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as onnx_passes

from qatkit.deploy.freeze import signature
from qatkit.deploy.freeze.frozen import FrozenActivation, FrozenModel
from qatkit.deploy.runtimes.ort import unshare
from qatkit.deploy.runtimes.runtime import WeightNames
from qatkit.deploy.writers.onnx.attention import fuse_attention
from qatkit.deploy.writers.onnx.barriers import add_barriers
from qatkit.deploy.writers.onnx.builder import DequantizeInputs, OnnxBuilder, OnnxDialect, made_by, numpy_type
from qatkit.deploy.writers.onnx.markers import DOMAIN
from qatkit.deploy.writers.onnx.qdq_groups import complete_groups
from qatkit.deploy.writers.onnx.weight_nodes import WeightNodes
from qatkit.deploy.writers.written import Tap
from qatkit.formats.types import SMALLEST_SCALE, float_dtype

_MIDDLE = 128  # The byte that stores a symmetric grid's zero.
# A runtime runs these as one with the layer before and the quantizer after, unless a result in between is asked for.
_FUSED = frozenset({"Relu", "Clip", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "MaxPool"})


class _Storage(NamedTuple):
    """The type that holds an activation's codes, the code of zero, and the least and greatest code that it can take."""

    dtype: Any
    zero: int
    low: float
    high: float


class _MarkerReplacer(OnnxBuilder):
    """Writes the nodes that each marker stands for.

    Attributes:
        taps: by the index of a use, where the file shows its values.
        shown_by: for a layer whose result goes straight into an activation, the index of that.
        quantized: by a value and a grid, its codes, so that it is quantized once for all its readers.
        on_own_grid: the same for a scale per token. ``tokens`` has the ratios and the scales of each such result.
    """

    def __init__(self, model: ir.Model, frozen: FrozenModel, dialect: OnnxDialect) -> None:
        super().__init__(model.graph)
        self.activations, self.dialect, self.signed = frozen.activations, dialect, frozen.target.signed
        self.layers, self.weights = frozen.layers, WeightNodes(self, frozen.layers, dialect)
        self.taps: dict[int, Tap] = {}
        self.shown_by: dict[int, int] = {}
        self.quantized: dict[tuple[Any, ...], DequantizeInputs] = {}
        self.on_own_grid: dict[tuple[ir.Value, str], ir.Value] = {}
        self.tokens: dict[Any, tuple[ir.Value, ir.Value]] = {}

    def lower(self, node: ir.Node) -> None:
        self.place, index, flag = node, node.attributes["use"].as_int(), node.attributes.get_int
        if node.op_type == "Activation":
            result = self.activation(index, bool(flag("inner")), *node.inputs)
        elif node.op_type == "Tokens":
            result = self.per_token(index, node.inputs[0])
        elif node.op_type == "TokenProduct":
            operands = self.tokens.get(node.inputs[0], node.inputs)
            result = self.token_product(index, node.attributes["input"].as_int(), *operands)
        elif node.op_type == "Product":
            result = self.product(index, node.inputs[0])
        elif node.op_type == "Tap":
            result = self.emit("Identity", self.activations[index].name, node.inputs[0])
        elif node.op_type == "Probe":
            result = cast(ir.Value, node.inputs[0])
            if (shown := _quantized_at(node.outputs[0])) is not None:
                self.shown_by[index] = shown
        elif node.op_type == "Lookup":
            result = self.weights.lookup(index, node.inputs[0])
        elif node.op_type == "Bias":
            result = self.weights.bias(index)
        else:
            result = self.weights.weight(index, bool(flag("transposed")))
        marked = node.outputs[0]
        if result.const_value is None:
            result.type, result.shape = marked.type, marked.shape
        if marked.is_graph_output():
            result.name, marked.name = marked.name, self.fresh("marker")
        if node.op_type in ("Tap", "Tokens", "Probe") or flag("inner") == 0:
            self.taps.setdefault(index, Tap(result.name or ""))
        marked.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)

    def activation(self, index: int, inner: bool, x: Any, computed_scale: Any = None) -> ir.Value:
        """Write Q/DQ. Every quantizer of an activation in a file comes from here."""
        use = self.activations[index]
        storage = dtype, zero, low, high = _storage(use, self.signed)
        is_integer, key = use.grid.levels == "int", (x, use.name, storage)
        if key not in self.quantized:
            scale = computed_scale or self.constant(f"{use.name}.scale", use.grid.scale.float())
            zero_point = self.constant(f"{use.name}.zero_point", np.array(zero, dtype))
            narrow = is_integer and (low, high) != (np.iinfo(dtype).min, np.iinfo(dtype).max) and use.constant
            on_codes = self.dialect.computes_on_codes and dtype == np.uint8  # ONNX Runtime has no Clip for 16 bits.
            x = self.as_pooling(x)
            if narrow and not on_codes and not inner:
                # There, a Clip is a Q/DQ group of its own.
                if self.dialect.qdq_groups and not made_by(x, "DequantizeLinear"):
                    unclamped = self.emit("QuantizeLinear", f"{use.name}.unclamped", x, scale, zero_point)
                    x = self.emit("DequantizeLinear", f"{use.name}.unclamped", unclamped, scale, zero_point)
                top = math.inf if (low, high) == (zero, np.iinfo(dtype).max) else high - zero
                x = self.clamped(use, x, *(float(use.grid.scale.float() * end) for end in (low - zero, top)))
            elif not is_integer and use.clip is not None and not inner:
                x = self.clamped(use, x, *use.clip)
            codes = self.emit("QuantizeLinear", f"{use.name}.codes", x, scale, zero_point)
            if narrow and on_codes:
                # On the codes, since a Clip before QuantizeLinear would keep the producer in float.
                limits = (self.constant(f"{use.name}.limit", np.array(limit, dtype)) for limit in (low, high))
                codes = self.emit("Clip", f"{use.name}.clipped", codes, *limits)
            self.quantized[key] = DequantizeInputs(codes, scale, zero_point)
        result = self.emit("DequantizeLinear", f"{use.name}.values", *self.quantized[key])
        # NumPy has no type in which to return FP8 codes, and QNN no product of 16-bit transposes that it also returns.
        is_turned = self.dialect.is_qnn and dtype == np.uint16 and made_by(x, "Transpose")
        if not inner and is_integer and self.dialect.shows_codes and not is_turned:
            self.taps[index] = Tap(self.quantized[key].codes.name or "", zero, use.grid.scale.reshape(()))
        # The ops that use this result ask for the same grid again, and get the same codes.
        self.quantized[result, use.name, _storage(use._replace(clip=None), self.signed)] = self.quantized[key]
        return result

    def clamped(self, use: FrozenActivation, x: ir.Value, low: float, high: float) -> ir.Value:
        if (low, high) == (0, math.inf):
            return self.emit("Relu", f"{use.name}.clipped", x)
        limits = (self.constant(f"{use.name}.limit", np.array(end, np.float32)) for end in (low, high))
        return self.emit("Clip", f"{use.name}.clipped", x, *limits)

    def per_token(self, index: int, x: Any) -> ir.Value:
        """Put each token on its own symmetric grid. A product takes ``tokens`` of the result in its place."""
        use = self.activations[index]
        if (x, use.name) not in self.on_own_grid:
            top, least = (self.numbers(number, np.float32) for number in (use.grid.qmax, SMALLEST_SCALE))
            peaks = self.emit("ReduceMax", f"{use.name}.peaks", self.emit("Abs", use.name, x), self.numbers([-1]))
            scales = self.emit("Max", f"{use.name}.scales", self.emit("Div", use.name, peaks, top), least)
            ratios = self.emit("Div", f"{use.name}.ratios", x, scales)
            y = self.emit("Mul", f"{use.name}.values", self.emit("Round", use.name, ratios), scales)
            self.on_own_grid[x, use.name], self.tokens[y] = y, (ratios, scales)
        return self.on_own_grid[x, use.name]

    def product(self, index: int, x: Any) -> ir.Value:
        """Multiply the codes that ``x`` is dequantized from by a weight's, with any number of axes."""
        layer, weight, (codes, scale, zero) = self.layers[index], self.weights.columns(index), x.producer().inputs
        steps = 1 if layer.bias_scale is None else layer.bias_scale
        bias = None if layer.bias is None else self.constant(f"{layer.name}.bias", layer.bias * steps)
        operands = codes, weight.codes, scale, weight.scale, zero, weight.zero_point, bias
        return self.emit("ort.MatMulIntegerToFloat", f"{layer.weight.name}.product", *operands)

    def token_product(self, index: int, input: int, steps: Any, scales: Any, zero_points: Any = None) -> ir.Value:
        """Multiply the codes of an activation that has a scale per token by a weight's. ``steps`` rounds to them."""
        layer, source = self.layers[index], self.activations[input].name
        weight = layer.weight
        name, (columns, scale, zero) = f"{weight.name}.product", self.weights.columns(index)
        if (steps, source) not in self.quantized:
            offset, one = self.numbers(_MIDDLE * (zero_points is None), np.uint8), self.numbers(1, np.float32)
            shifted = steps if zero_points is None else self.emit("Add", f"{source}.add", steps, zero_points)
            codes = self.emit("QuantizeLinear", f"{source}.codes", shifted, one, offset)
            self.quantized[steps, source] = DequantizeInputs(codes, one, offset)
        codes, _, middle = self.quantized[steps, source]
        sums = self.emit("MatMulInteger", name, codes, columns, middle, zero)
        if zero_points is None:
            self.taps[input] = Tap(codes.name or "", _MIDDLE, scales.name)
        else:
            # The kernel takes one zero point for all rows, so each row's share comes off afterwards.
            totals = self.constant(f"{weight.name}.totals", weight.centered().sum(1 - layer.site.axis).int())
            zeros = self.emit("Cast", name, zero_points, to=int(ir.DataType.INT32))
            sums = self.emit("Sub", name, sums, self.emit("Mul", name, zeros, totals))
            self.taps[input] = Tap(steps.name, zero_point=0, scale=scales.name)
        floats = self.emit("Cast", name, sums, to=int(ir.DataType.FLOAT))
        return self.emit("Mul", name, self.emit("Mul", name, floats, scales), scale)

    def as_pooling(self, x: Any) -> ir.Value:
        """Write a mean over all spatial axes as GlobalAveragePool, which has an integer kernel."""
        if (mean := made_by(x, "ReduceMean")) is None or len(mean.inputs) < 2 or len(x.shape or ()) < 3:
            return x
        axes, rank = ir.convenience.get_const_tensor(mean.inputs[1]), len(x.shape)
        if axes is None or not mean.attributes.get_int("keepdims", 1):
            return x
        spatial = sorted(int(axis) % rank for axis in axes.numpy()) == list(range(2, rank))
        return self.emit("GlobalAveragePool", "pooled", mean.inputs[0]) if spatial else x


def _quantized_at(value: ir.Value) -> int | None:
    """Return the activation that a layer's result goes straight into, if there is one."""
    for node in value.consumers():
        if (node.domain, node.op_type) == (DOMAIN, "Activation") and not node.attributes.get_int("inner"):
            return node.attributes["use"].as_int()
        if node.op_type in _FUSED and (found := _quantized_at(node.outputs[0])) is not None:
            return found
    return None


def _storage(use: FrozenActivation, signed: bool) -> _Storage:
    grid = use.grid
    if grid.levels != "int":
        return _Storage(numpy_type(float_dtype(grid.levels)), 0, *(use.clip or (-math.inf, math.inf)))
    low, high, zero = int(grid.qmin), int(grid.qmax), 0 if grid.zero_point is None else int(grid.zero_point)
    dtype, half = (np.uint8, 128) if high - low < 256 else (np.uint16, 32768)
    is_centered = -half <= low < 0 and high < half
    shift = half if is_centered else -min(low, 0)
    if use.clip is not None:
        # Rounding keeps order, so clamping before it is clamping to the codes of the ends after it.
        ends = torch.round(torch.tensor(use.clip) / grid.scale) + zero
        low, high = (int(end) for end in ends.clamp(low, high))
    if signed and is_centered and dtype == np.uint8:
        return _Storage(np.int8, zero, low, high)
    return _Storage(dtype, zero + shift, low + shift, high + shift)


def lower(
    model: ir.Model, frozen: FrozenModel, dialect: OnnxDialect
) -> tuple[dict[int, int], dict[int, Tap], dict[int, WeightNames]]:
    """Return, by index, the activation that shows a layer's result, where other results are, and where weights are."""
    _name_axes(model, frozen)
    writer = _MarkerReplacer(model, frozen, dialect)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            writer.lower(node)
    if dialect.fuses:
        fuse_attention(writer)
    if dialect.qdq_groups:
        complete_groups(writer)
    if dialect.barriers:
        add_barriers(writer)
    if dialect.barriers and not dialect.saturates:
        unshare(model.graph, ".zero_point")
    model.graph.opset_imports.pop(DOMAIN, None)
    onnx_passes.RemoveUnusedNodesPass()(model)
    # The exporter's notes hold stack traces with the paths of the user's machine, and outweigh a small model.
    onnx_passes.ClearMetadataAndDocStringPass()(model)
    results = [value for node in model.graph for value in node.outputs]
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *results):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "qatkit", None
    alive, hidden = {value.name for value in results}, writer.shown_by.keys() | writer.weights.in_half
    taps = {index: tap for index, tap in writer.taps.items() if tap.output in alive and index not in hidden}
    return writer.shown_by, taps, writer.weights.names


def _name_axes(model: ir.Model, frozen: FrozenModel) -> None:
    """Replace the tracer's symbols, such as s77, by the user's names or by "batch" and "sequence".

    A runtime may assume that axes of one name are equal, so only a mask shares those of the input before it.
    """
    names: dict[str, str] = {}
    axes = frozen.dynamic_axes()
    inputs, shapes = list(model.graph.inputs), [tensor.shape for tensor in frozen.inputs.values()]
    for index, value in enumerate(inputs):
        is_mask = index > 0 and "mask" in (value.name or "") and shapes[index] == shapes[index - 1]
        for axis, size in enumerate(shape_of(value)):
            if isinstance(size, str) and size.isidentifier() and size not in names:
                taken, given = list(names.values()), getattr(axes[index].get(axis), "__name__", None)
                shared = names.get(str(shape_of(inputs[index - 1])[axis])) if is_mask else None
                name = "sequence" if axis else "batch"
                name = signature.distinct([f"{value.name}_{name}" if name in taken else name], taken)[0]
                names[size] = given or shared or name
    for value in (*inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = type(value.shape)([names.get(n) if isinstance(n, str) else n for n in shape_of(value)])


def shape_of(value: ir.Value) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape or ())
