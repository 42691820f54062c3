"""Replace the markers of a traced model by QuantizeLinear, DequantizeLinear and integer initializers."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as onnx_passes
from torch import Tensor

from qatkit.deploy.script import Activation, Script
from qatkit.deploy.tracing import DOMAIN
from qatkit.passes.freezing import FrozenWeight
from qatkit.passes.targets import Target

_SAFE_WEIGHT = 64  # 2 × 255 × 64 still fits the 16-bit sum of a pair of products.

# Ops that ONNX Runtime merges into a layer, or moves a QuantizeLinear across.
_SEEN_THROUGH = frozenset({
    "Relu", "Clip", "BatchNormalization", "Add", "Mul", "Reshape", "Transpose", "MaxPool", "Slice",
    "Squeeze", "Unsqueeze",
})  # fmt: skip


class Tap(NamedTuple):
    """Where the file holds the codes of an activation, and the code of zero there; None if it holds the values."""

    value: str
    dtype: int
    zero_point: int | None


class Lowered(NamedTuple):
    """For each use in the script: the activation's codes, and the name of the layer's weight initializer."""

    taps: dict[int, Tap]
    weights: dict[int, str]


class _Codes(NamedTuple):
    """The inputs of a DequantizeLinear."""

    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value


class _Writer:
    def __init__(self, model: ir.Model, script: Script, target: Target) -> None:
        self.graph, self.script, self.target = model.graph, script, target
        self.lowered = Lowered({}, {})
        self.names = {value.name for node in self.graph for value in node.outputs} | set(self.graph.initializers)
        self.names |= {value.name for value in self.graph.inputs}
        self.constants: dict[Any, ir.Value] = {}
        self.quantized: dict[tuple[ir.Value, str, int, int], _Codes] = {}
        self.place: ir.Node

    def fresh(self, name: str) -> str:
        unique, count = name, 1
        while unique in self.names:
            count += 1
            unique = f"{name}_{count}"
        self.names.add(unique)
        return unique

    def constant(self, name: str, data: Tensor | np.ndarray) -> ir.Value:
        """Return an initializer; equal ones, such as tied weights, are stored once."""
        array = np.asarray(data.numpy() if isinstance(data, Tensor) else data, order="C")
        key = (array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest())
        if key not in self.constants:
            tensor = ir.tensor(array, name=self.fresh(name))
            value = ir.Value(
                name=tensor.name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor
            )
            self.graph.register_initializer(value)
            self.constants[key] = value
        return self.constants[key]

    def emit(self, op: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op, inputs, attributes)
        node.outputs[0].name = node.name = self.fresh(name)
        self.graph.insert_before(self.place, node)
        return node.outputs[0]

    def lower(self, node: ir.Node) -> None:
        self.place, use = node, node.attributes["use"].as_int()
        if node.op_type == "Activation":
            result = self.activation(use, node.inputs[0], bool(node.attributes["reshaped"].as_int()))
        elif node.op_type == "Tap":
            result = self.emit("Identity", self.script.activations[use].name, node.inputs[0])  # type: ignore[arg-type]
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
        if node.op_type == "Tap":
            self.lowered.taps[use] = Tap(result.name or "", int(ir.DataType.FLOAT), None)
        marked.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)

    def activation(self, index: int, x: Any, reshaped: bool) -> ir.Value:
        use = self.script.activations[index]
        dtype, zero, low, high = _activation_codes(use)
        key = (x, use.name, low, high)
        if key not in self.quantized:
            scale = self.constant(f"{use.name}.scale", use.grid.scale.float())
            zero_point = self.constant(f"{use.name}.zero_point", np.array(zero, dtype))
            codes = self.emit("QuantizeLinear", f"{use.name}.codes", self.as_pooling(x), scale, zero_point)
            if (low, high) != (np.iinfo(dtype).min, np.iinfo(dtype).max):
                # On the codes, since a Clip before QuantizeLinear would keep the producer in float.
                limits = (self.constant(f"{use.name}.limit", np.array(limit, dtype)) for limit in (low, high))
                codes = self.emit("Clip", f"{use.name}.clipped", codes, *limits)
            self.quantized[key] = _Codes(codes, scale, zero_point)
        if not reshaped:
            element = int(ir.DataType.from_numpy(np.dtype(dtype)))
            self.lowered.taps[index] = Tap(self.quantized[key].codes.name or "", element, zero)
        result = self.emit("DequantizeLinear", f"{use.name}.values", *self.quantized[key])
        # The ops that use this result ask for the same grid again, and get the same codes.
        self.quantized[(result, use.name, *_activation_codes(use._replace(clip=None))[2:])] = self.quantized[key]
        return result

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

    def stored(self, index: int, weight: FrozenWeight) -> _Codes:
        codes, zero = weight.codes.numpy(), None if weight.zero_point is None else weight.zero_point.numpy()
        if weight.bits > 8:
            codes = codes.astype(np.int16 if zero is None else np.uint16)
        elif zero is None and self.target.saturates and max(int(codes.max()), -int(codes.min())) > _SAFE_WEIGHT:
            codes, zero = codes.view(np.uint8) ^ np.uint8(128), np.full(weight.scale.shape, 128)
        zero = np.zeros(weight.scale.shape) if zero is None else zero
        stored = _Codes(
            self.constant(f"{weight.name}.codes", codes),
            self.constant(f"{weight.name}.scale", weight.scale),
            self.constant(f"{weight.name}.zero_point", zero.astype(codes.dtype)),
        )
        self.lowered.weights[index] = stored.codes.name or ""
        return stored

    def weight(self, index: int, transposed: bool) -> ir.Value:
        weight = self.script.layers[index].frozen.weight
        weight = weight.transposed() if transposed else weight
        layout = {"axis": weight.groups.axis, "block_size": weight.groups.block}
        attributes = {name: value for name, value in layout.items() if value is not None}
        return self.emit("DequantizeLinear", f"{weight.name}.values", *self.stored(index, weight), **attributes)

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
        if axis is not None and block is None:
            weight = weight._replace(groups=weight.groups._replace(axis=1, block=weight.codes.shape[1]))
        codes, scale, zero = self.stored(index, weight)
        rows = self.emit("Gather", f"{name}.rows", codes, ids)
        if axis is None:
            return self.emit("DequantizeLinear", f"{name}.values", rows, scale, zero)
        scale, zero = (self.emit("Gather", f"{name}.row_grid", table, ids) for table in (scale, zero))
        if block is None:
            last = self.constant("last_axis", np.array([-1]))
            scale, zero = (self.emit("Unsqueeze", f"{name}.row_grid", values, last) for values in (scale, zero))
        return self.emit(
            "DequantizeLinear", f"{name}.values", rows, scale, zero, axis=-1, block_size=weight.groups.block
        )


def _activation_codes(use: Activation) -> tuple[Any, int, int, int]:
    """Return the type that stores an activation, the code of zero, and the least and greatest code that it can take."""
    grid = use.grid
    low, high, zero = int(grid.qmin), int(grid.qmax), 0 if grid.zero_point is None else int(grid.zero_point)
    if use.clip is not None:
        # Rounding keeps order, so clamping before it is clamping to the codes of the ends after it.
        ends = torch.round(torch.tensor(use.clip) / grid.scale) + zero
        low, high = (int(end) for end in ends.clamp(low, high))
    dtype = np.uint8 if grid.qmax - grid.qmin < 256 else np.uint16
    shift = np.iinfo(dtype).max // 2 + 1 if grid.qmin < 0 else 0
    return dtype, zero + shift, low + shift, high + shift


def _producer(node: ir.Node, index: int) -> ir.Node | None:
    value = node.inputs[index]
    return None if value is None else value.producer()


def _follows_float_layer(node: ir.Node) -> bool:
    source = _producer(node, 0)
    while source is not None and source.op_type in _SEEN_THROUGH:
        source = _producer(source, 0)
    if source is None or source.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return False
    if source.op_type == "MatMul":
        return _producer(source, 1) is None
    constants = (_producer(source, index) for index in range(1, len(source.inputs)))
    return any(constant is None or constant.op_type != "DequantizeLinear" for constant in constants)


def lower(model: ir.Model, script: Script, target: Target) -> Lowered:
    writer = _Writer(model, script, target)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            writer.lower(node)
    for node in list(model.graph):
        if node.op_type == "QuantizeLinear" and _follows_float_layer(node):
            # ONNX Runtime quantizes a float weight or bias that it finds between Q/DQ nodes. A sum of one term
            # hides the layer from it.
            writer.place = node
            node.replace_input_with(0, writer.emit("Sum", "kept_float", node.inputs[0]))  # type: ignore[arg-type]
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
