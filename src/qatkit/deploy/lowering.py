"""Replace the markers of a traced model by QuantizeLinear, DequantizeLinear and integer initializers."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as onnx_passes
from torch import Tensor

from qatkit.deploy.barriers import add_barriers
from qatkit.deploy.builder import FP8, Builder
from qatkit.deploy.dynamic import DynamicWriter, has_integer_product
from qatkit.deploy.script import Activation, Script, Tap
from qatkit.deploy.tracing import DOMAIN
from qatkit.passes.freezing import FrozenWeight
from qatkit.passes.targets import Target

_SAFE_WEIGHT = 64  # 2 × 255 × 64 still fits the 16-bit sum of a pair of products.
_SHORTEST_BLOCK = 8  # Below this, float32 scales outweigh their 4-bit codes.


class WeightNames(NamedTuple):
    """The initializer that holds a weight's codes, and the value that holds it dequantized."""

    codes: str
    values: str


class Lowered(NamedTuple):
    """For each use in the script: the activation's codes, and the layer's weight."""

    taps: dict[int, Tap]
    weights: dict[int, WeightNames]


class _Codes(NamedTuple):
    """The inputs of a DequantizeLinear."""

    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None


class _Writer(Builder):
    def __init__(self, model: ir.Model, script: Script, target: Target) -> None:
        super().__init__(model.graph)
        self.script, self.target, self.dynamic = script, target, DynamicWriter(self)
        self.lowered = Lowered({}, {})
        self.quantized: dict[tuple[ir.Value, str, float, float], _Codes] = {}
        self.unpacked: dict[tuple[ir.Value, ir.Value | None], ir.Value] = {}

    def lower(self, node: ir.Node) -> None:
        self.place, use = node, node.attributes["use"].as_int()
        fp8 = node.op_type == "Activation" and self.script.activations[use].grid.rounding == "e4m3"
        if fp8:
            result = self.fp8_activation(self.script.activations[use], node.inputs[0])
        elif node.op_type == "Activation":
            result = self.activation(use, node.inputs[0], bool(node.attributes["reshaped"].as_int()))
        elif node.op_type == "Dynamic":
            result, self.lowered.taps[use] = self.dynamic.values(self.script.activations[use], node.inputs[0])
        elif node.op_type == "TokenProduct":
            result = self.token_product(use, node.attributes["activation"].as_int(), node.inputs[0])
        elif node.op_type == "Tap":
            result = self.emit("Identity", self.script.activations[use].name, node.inputs[0])
        elif node.op_type == "Lookup":
            result = self.lookup(use, node.inputs[0])
        elif node.op_type == "Bias":
            result = self.bias(use)
        else:
            result = self.weight(use, bool(node.attributes["transposed"].as_int()))
        marked = node.outputs[0]
        if result.const_value is None:
            result.type, result.shape = marked.type, marked.shape
        if marked.is_graph_output():
            result.name, marked.name = marked.name, self.fresh("marker")
        if node.op_type == "Activation" and (fp8 or self.target.runtime == "openvino"):
            # A second reader of the codes would keep OpenVINO from fusing Q/DQ, and so from its integer kernels.
            # NumPy has no type in which a runtime could return FP8 codes.
            tapped = not node.attributes["reshaped"].as_int()
        else:
            tapped = node.op_type == "Tap"
        if tapped:
            self.lowered.taps[use] = Tap(result.name or "", int(ir.DataType.FLOAT), None)
        marked.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)

    def activation(self, index: int, x: Any, reshaped: bool) -> ir.Value:
        use = self.script.activations[index]
        dtype, zero, low, high = _activation_codes(use, self.target.signed)
        key = (x, use.name, low, high)
        if key not in self.quantized:
            scale = self.constant(f"{use.name}.scale", use.grid.scale.float())
            zero_point = self.constant(f"{use.name}.zero_point", np.array(zero, dtype))
            narrow = (low, high) != (np.iinfo(dtype).min, np.iinfo(dtype).max)
            # ONNX Runtime has no Clip for 16-bit codes.
            on_codes = self.target.computes_on_codes and dtype == np.uint8
            x = self.as_pooling(x)
            if narrow and not on_codes and not reshaped:  # What was only reshaped is within the limits already.
                x = self.clamped(use, x, low - zero, high - zero, unbounded=high == np.iinfo(dtype).max)
            codes = self.emit("QuantizeLinear", f"{use.name}.codes", x, scale, zero_point)
            if narrow and on_codes:
                # On the codes, since a Clip before QuantizeLinear would keep the producer in float.
                limits = (self.constant(f"{use.name}.limit", np.array(limit, dtype)) for limit in (low, high))
                codes = self.emit("Clip", f"{use.name}.clipped", codes, *limits)
            self.quantized[key] = _Codes(codes, scale, zero_point)
        result = self.emit("DequantizeLinear", f"{use.name}.values", *self.quantized[key])
        if not reshaped:
            element = int(ir.DataType.from_numpy(np.dtype(dtype)))
            self.lowered.taps[index] = Tap(self.quantized[key].codes.name or "", element, zero)
        # The ops that use this result ask for the same grid again, and get the same codes.
        limits_again = _activation_codes(use._replace(clip=None), self.target.signed)[2:]
        self.quantized[(result, use.name, *limits_again)] = self.quantized[key]
        return result

    def fp8_activation(self, use: Activation, x: Any) -> ir.Value:
        key = (x, use.name, *(use.clip or (-math.inf, math.inf)))
        if key not in self.quantized:
            scale = self.constant(f"{use.name}.scale", use.grid.scale.float())
            zero_point = self.constant(f"{use.name}.zero_point", np.zeros((), FP8.numpy()))
            if use.clip == (0.0, math.inf):
                x = self.emit("Relu", f"{use.name}.clipped", x)
            elif use.clip is not None:
                limits = (self.constant(f"{use.name}.limit", np.array(end, np.float32)) for end in use.clip)
                x = self.emit("Clip", f"{use.name}.clipped", x, *limits)
            codes = self.emit("QuantizeLinear", f"{use.name}.codes", x, scale, zero_point)
            self.quantized[key] = _Codes(codes, scale, zero_point)
        result = self.emit("DequantizeLinear", f"{use.name}.values", *self.quantized[key])
        self.quantized[result, use.name, -math.inf, math.inf] = self.quantized[key]
        return result

    def token_product(self, index: int, activation: int, x: Any) -> ir.Value:
        """Multiply ``x``, which has a scale per token, by a matrix: as integers where the runtime can."""
        site, frozen, _ = self.script.layers[index]
        use = self.script.activations[activation]
        # Stored with a row for each output, as a tied embedding is. The runtime transposes it when it loads the file.
        weight = frozen.weight.transposed() if site.axis else frozen.weight
        if not (self.target.computes_on_codes and has_integer_product(use.grid, weight)):
            matrix = self.weight(index, transposed=bool(site.axis))
            return self.emit("MatMul", site.name, x, self.emit("Transpose", f"{weight.name}.columns", matrix))
        codes, scale, zero = self.stored(weight, packed=False)
        self.lowered.weights[index] = WeightNames(codes.name or "", "")
        columns = self.emit("Transpose", f"{weight.name}.columns", codes)
        result, self.lowered.taps[activation] = self.dynamic.product(x, weight, columns, scale, zero)
        return result

    def clamped(self, use: Activation, x: ir.Value, low: int, high: int, *, unbounded: bool) -> ir.Value:
        """Hold ``x`` between ``low`` and ``high`` steps, before it is quantized."""
        if low == 0 and unbounded:
            return self.emit("Relu", f"{use.name}.clipped", x)
        limits = (self.constant(f"{use.name}.limit", use.grid.scale.float().reshape(()) * end) for end in (low, high))
        return self.emit("Clip", f"{use.name}.clipped", x, *limits)

    def as_pooling(self, x: Any) -> ir.Value:
        """Write a mean over all spatial axes as GlobalAveragePool, which has an integer kernel."""
        mean = x.producer()
        if mean is None or mean.op_type != "ReduceMean" or len(mean.inputs) < 2 or len(x.shape or ()) < 3:
            return x
        axes, rank = ir.convenience.get_const_tensor(mean.inputs[1]), len(x.shape)
        if axes is None or not mean.attributes.get_int("keepdims", 1):
            return x
        spatial = sorted(int(axis) % rank for axis in axes.numpy()) == list(range(2, rank))
        return self.emit("GlobalAveragePool", "pooled", mean.inputs[0]) if spatial else x

    def stored(self, weight: FrozenWeight, *, packed: bool) -> _Codes:
        """Return a weight's initializers. Codes of 4 bits or fewer go two to a byte, and stay so if ``packed``."""
        codes = (weight.codes.view(torch.uint8) if weight.is_fp8 else weight.codes).numpy()
        zero = None if weight.zero_point is None else weight.zero_point.numpy()
        if weight.is_fp8:
            codes, zero = codes.view(FP8.numpy()), np.zeros(weight.scale.shape)
        elif weight.bits > 8:
            codes = codes.astype(np.int16 if zero is None else np.uint16)
        elif zero is None and self.target.saturates and max(int(codes.max()), -int(codes.min())) > _SAFE_WEIGHT:
            codes, zero = codes.view(np.uint8) ^ np.uint8(128), np.full(weight.scale.shape, 128)
        if zero is None and weight.groups.block is None:
            zero = np.zeros(weight.scale.shape)
        dtype, nibbles = codes.dtype, _nibble_type(weight)
        if nibbles is not None and packed:
            dtype = nibbles.numpy()
        if nibbles is not None and not packed and self.target.unpacks:
            stored = self.unpacking(weight, codes, nibbles)
        else:
            stored = self.constant(f"{weight.name}.codes", codes.astype(dtype, copy=False))
        return _Codes(
            stored,
            self.constant(f"{weight.name}.scale", weight.scale),
            None
            if zero is None
            else self.constant(f"{weight.name}.zero_point", zero.astype(codes.dtype).astype(dtype)),
        )

    def unpacking(self, weight: FrozenWeight, codes: np.ndarray, nibbles: ir.DataType) -> ir.Value:
        """Store nibbles and return the bytes that integer kernels take. The runtime folds these nodes on loading."""
        wide, signs = int(ir.DataType.from_numpy(codes.dtype)), None
        if nibbles == ir.DataType.INT4 and codes.max() > 7:
            # A negative gamma has turned -8 into 8 in some channels, so those are stored negated.
            others = tuple(axis for axis in range(codes.ndim) if axis != weight.groups.axis)
            signs = np.where(codes.max(others, keepdims=True) > 7, -1, 1).astype(np.int32)
        small = self.constant(
            f"{weight.name}.codes", (codes if signs is None else codes * signs).astype(nibbles.numpy())
        )
        factors = None if signs is None else self.constant(f"{weight.name}.signs", signs)
        if (small, factors) not in self.unpacked:
            value = small
            if factors is not None:
                value = self.emit("Cast", f"{small.name}.widened", small, to=int(ir.DataType.INT32))
                value = self.emit("Mul", f"{small.name}.signed", value, factors)
            self.unpacked[small, factors] = self.emit("Cast", f"{small.name}.unpacked", value, to=wide)
        return self.unpacked[small, factors]

    def weight(self, index: int, transposed: bool) -> ir.Value:
        weight = self.script.layers[index].frozen.weight
        weight = weight.transposed() if transposed else weight
        shape = weight.codes.shape
        weight = weight if self.target.short_blocks else _in_whole_blocks(weight)
        layout = {"axis": weight.groups.axis, "block_size": weight.groups.block}
        attributes = {name: value for name, value in layout.items() if value is not None}
        stored = self.stored(weight, packed=weight.groups.block is not None)
        result = self.emit("DequantizeLinear", f"{weight.name}.values", *stored, **attributes)
        self.lowered.weights[index] = WeightNames(stored.codes.name or "", result.name or "")
        if weight.codes.shape != shape:
            starts, ends = (self.constant(f"{weight.name}.corner", np.array(corner)) for corner in ((0, 0), shape))
            result = self.emit("Slice", f"{weight.name}.unpadded", result, starts, ends)
        return result

    def bias(self, index: int) -> ir.Value:
        site, (_, bias, scale), _ = self.script.layers[index]
        assert bias is not None
        stored = self.constant(f"{site.name}.bias", bias)
        if scale is None:
            return stored
        steps = self.constant(f"{site.name}.bias.scale", scale)
        return self.emit("DequantizeLinear", f"{site.name}.bias.values", stored, steps, axis=0)

    def lookup(self, index: int, ids: Any) -> ir.Value:
        """Gather the rows as integers and scale only those, since a runtime would dequantize the whole table."""
        weight = self.script.layers[index].frozen.weight
        name, (axis, block) = weight.name, weight.groups
        if not self.target.computes_on_codes or weight.is_fp8:  # Gather takes no FP8.
            return self.emit("Gather", f"{name}.rows", self.weight(index, transposed=False), ids)
        # A product needs blocks as [inputs, outputs], so a table that is tied to one is stored that way round.
        turned = block is not None and any(
            layer.site.kind == "linear" and layer.frozen.weight.name == name for layer in self.script.layers
        )
        if axis is not None and block is None:
            weight = weight._replace(groups=weight.groups._replace(axis=1, block=weight.codes.shape[1]))
        codes, scale, zero = self.stored(weight.transposed() if turned else weight, packed=False)
        self.lowered.weights[index] = WeightNames(codes.name or "", "")

        def gather(part: str, table: ir.Value | None) -> ir.Value | None:
            if table is not None and turned:
                table = self.emit("Transpose", f"{name}.table", table, perm=[1, 0])
            return None if table is None else self.emit("Gather", f"{name}.{part}", table, ids)

        rows = gather("rows", codes)
        if axis is None:
            return self.emit("DequantizeLinear", f"{name}.values", rows, scale, zero)
        grid = [gather("row_grid", table) for table in (scale, zero) if table is not None]
        if block is None:
            last = self.constant("last_axis", np.array([-1]))
            grid = [self.emit("Unsqueeze", f"{name}.row_grid", values, last) for values in grid]
        return self.emit("DequantizeLinear", f"{name}.values", rows, *grid, axis=-1, block_size=weight.groups.block)


def _in_whole_blocks(weight: FrozenWeight) -> FrozenWeight:
    """Return the weight in blocks that divide its rows: shorter ones with their scales repeated, or padded rows."""
    axis, block = weight.groups
    if axis is None or block is None or weight.codes.shape[axis] % block == 0:
        return weight
    shorter = math.gcd(block, weight.codes.shape[axis])
    if shorter < _SHORTEST_BLOCK:
        filler = weight.codes.narrow(axis, -1, 1)
        return weight._replace(codes=torch.cat([weight.codes, *[filler] * (-weight.codes.shape[axis] % block)], axis))
    count = weight.codes.shape[axis] // shorter

    def repeated(table: Tensor) -> Tensor:
        return table.repeat_interleave(block // shorter, axis).narrow(axis, 0, count)

    zero = None if weight.zero_point is None else repeated(weight.zero_point)
    return weight._replace(scale=repeated(weight.scale), zero_point=zero, groups=weight.groups._replace(block=shorter))


def _nibble_type(weight: FrozenWeight) -> ir.DataType | None:
    """Return the 4-bit type that holds a weight's codes, if one does."""
    if weight.bits > 4:
        return None
    return ir.DataType.INT4 if weight.zero_point is None else ir.DataType.UINT4


def _activation_codes(use: Activation, signed: bool) -> tuple[Any, int, int, int]:
    """Return the type that stores an activation, the code of zero, and the least and greatest code that it can take."""
    grid = use.grid
    low, high, zero = int(grid.qmin), int(grid.qmax), 0 if grid.zero_point is None else int(grid.zero_point)
    if use.clip is not None:
        # Rounding keeps order, so clamping before it is clamping to the codes of the ends after it.
        ends = torch.round(torch.tensor(use.clip) / grid.scale) + zero
        low, high = (int(end) for end in ends.clamp(low, high))
    if signed and grid.qmin < 0 and grid.qmax < 128:
        return np.int8, zero, low, high
    dtype = np.uint8 if grid.qmax - grid.qmin < 256 else np.uint16
    shift = np.iinfo(dtype).max // 2 + 1 if grid.qmin < 0 else 0
    return dtype, zero + shift, low + shift, high + shift


def lower(model: ir.Model, script: Script, target: Target) -> Lowered:
    writer = _Writer(model, script, target)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            writer.lower(node)
    if target.runtime == "onnxruntime":
        add_barriers(writer)
    model.graph.opset_imports.pop(DOMAIN, None)
    onnx_passes.RemoveUnusedNodesPass()(model)
    # The exporter's notes hold stack traces with the paths of the user's machine, and outweigh a small model.
    onnx_passes.ClearMetadataAndDocStringPass()(model)
    for value in (
        *model.graph.inputs,
        *model.graph.initializers.values(),
        *(v for n in model.graph for v in n.outputs),
    ):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "qatkit", None
    alive = {value.name for node in model.graph for value in node.outputs}
    return writer.lowered._replace(taps={use: tap for use, tap in writer.lowered.taps.items() if tap.value in alive})
