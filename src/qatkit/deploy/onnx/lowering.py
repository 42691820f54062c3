"""Replace the markers of a traced model by QuantizeLinear, DequantizeLinear and integer initializers."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as onnx_passes

from qatkit.deploy.onnx.barriers import add_barriers
from qatkit.deploy.onnx.builder import FP8, Builder, Quantized
from qatkit.deploy.onnx.dynamic import DynamicWriter, has_integer_product
from qatkit.deploy.onnx.tracing import DOMAIN
from qatkit.deploy.onnx.weight_nodes import WeightNames, WeightWriter
from qatkit.deploy.script import Activation, Script, Tap
from qatkit.targets import Target


class Lowered(NamedTuple):
    """For each use in the script: the activation's codes, and the layer's weight."""

    taps: dict[int, Tap]
    weights: dict[int, WeightNames]


class _Writer(Builder):
    def __init__(self, model: ir.Model, script: Script, target: Target) -> None:
        super().__init__(model.graph)
        self.script, self.target, self.dynamic = script, target, DynamicWriter(self)
        self.weights = WeightWriter(self, script, target)
        self.taps: dict[int, Tap] = {}
        self.quantized: dict[tuple[ir.Value, str, float, float], Quantized] = {}

    def lower(self, node: ir.Node) -> None:
        self.place, use = node, node.attributes["use"].as_int()
        fp8 = node.op_type == "Activation" and self.script.activations[use].grid.rounding == "e4m3"
        if fp8:
            result = self.fp8_activation(self.script.activations[use], node.inputs[0])
        elif node.op_type == "Activation":
            result = self.activation(use, node.inputs[0], bool(node.attributes["reshaped"].as_int()))
        elif node.op_type == "Dynamic":
            result, self.taps[use] = self.dynamic.values(self.script.activations[use], node.inputs[0])
        elif node.op_type == "TokenProduct":
            result = self.token_product(use, node.attributes["activation"].as_int(), node.inputs[0])
        elif node.op_type == "Tap":
            result = self.emit("Identity", self.script.activations[use].name, node.inputs[0])
        elif node.op_type == "Lookup":
            result = self.weights.lookup(use, node.inputs[0])
        elif node.op_type == "Bias":
            result = self.weights.bias(use)
        else:
            result = self.weights.weight(use, bool(node.attributes["transposed"].as_int()))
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
            self.taps[use] = Tap(result.name or "", int(ir.DataType.FLOAT), None)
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
            self.quantized[key] = Quantized(codes, scale, zero_point)
        result = self.emit("DequantizeLinear", f"{use.name}.values", *self.quantized[key])
        if not reshaped:
            element = int(ir.DataType.from_numpy(np.dtype(dtype)))
            self.taps[index] = Tap(self.quantized[key].codes.name or "", element, zero)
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
            self.quantized[key] = Quantized(codes, scale, zero_point)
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
            matrix = self.weights.weight(index, transposed=bool(site.axis))
            return self.emit("MatMul", site.name, x, self.emit("Transpose", f"{weight.name}.columns", matrix))
        codes, scale, zero = self.weights.stored(weight, packed=False)
        self.weights.names[index] = WeightNames(codes.name or "", "")
        columns = self.emit("Transpose", f"{weight.name}.columns", codes)
        result, self.taps[activation] = self.dynamic.product(x, weight, columns, scale, zero)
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
    return Lowered({use: tap for use, tap in writer.taps.items() if tap.value in alive}, writer.weights.names)
