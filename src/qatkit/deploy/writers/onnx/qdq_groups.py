"""Making each integer op a Q/DQ group, with its own DQ and Q, for a runtime that moves no quantizer by itself."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qatkit.deploy.writers import integer_operands
from qatkit.deploy.writers.onnx.builder import DQ, OnnxBuilder, Q, made_by

_MOVES = frozenset({
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "MaxPool", "Pad", "Resize",
    "DepthToSpace", "SpaceToDepth",
})  # fmt: skip


def _constant(value: ir.Value | None) -> Any:
    found = None if value is None else ir.convenience.get_const_tensor(value)
    return None if found is None else found.numpy()


def _dequantizer(value: ir.Value | None) -> Any:
    """Return the DQ with one scale that makes ``value``, if one does."""
    return node if (node := made_by(value, DQ)) and np.ndim(_constant(node.inputs[1])) == 0 else None


def _quantizer(value: ir.Value) -> Any:
    users = value.consumers()
    return users[0] if len(users) == 1 and users[0].op_type == Q and not value.is_graph_output() else None


def _bytes_behind(quantizer: ir.Node) -> ir.Value | None:
    """Return the bytes that a Q only gives back after they were cast to floats."""
    cast, (scale, zero) = made_by(quantizer.inputs[0], "Cast"), map(_constant, quantizer.inputs[1:])
    is_same = cast and cast.inputs[0].dtype == ir.DataType.UINT8 and (scale, zero, zero.dtype) == (1, 0, np.uint8)
    return cast.inputs[0] if is_same else None


def _moves(node: ir.Node) -> bool:
    blends = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"
    fills = node.op_type == "Pad" and len(node.inputs) > 2 and bool(np.any(_constant(node.inputs[2])))
    return node.op_type in _MOVES and not blends and not fills


def complete_groups(builder: OnnxBuilder) -> None:
    for node in reversed(list(builder.graph)):
        # A result that is reshaped on its way to its quantizer.
        source = made_by(node.inputs[0], "Gemm", "LayerNormalization") if node.op_type == "Reshape" else None
        if source and (after := _quantizer(node.outputs[0])):
            _requantize(builder, source.outputs[0], after)
    for node in list(builder.graph):
        builder.place, source = node, _dequantizer(node.inputs[0]) if node.inputs else None
        if node.op_type == Q and (values := _constant(node.inputs[0])) is not None:
            _fold(builder, node, values)
        elif node.op_type == Q and (codes := _bytes_behind(node)) is not None:
            node.outputs[0].replace_all_uses_with(codes)
        elif source is not None and _moves(node):
            for output in node.outputs[: 1 if node.op_type == "MaxPool" else None]:
                _requantize(builder, output, source)
        elif source is not None and node.op_type == "BatchNormalization" and _quantizer(node.outputs[0]):
            _as_convolution(builder, node, source)
        elif node.op_type in ("Add", "Sub", "Mul", "Div") and _quantizer(node.outputs[0]):
            _code_number(builder, node)
    _unshare(builder)
    builder.graph.sort()


def _unshare(builder: OnnxBuilder) -> None:
    """QNN gives a tensor one scale, so equal codes with other scales need other names."""
    for value in list(builder.graph.initializers.values()):
        readers = [node for node, index in value.uses() if node.op_type == DQ and not index]
        for node in readers[1:]:
            if node.inputs[1:] != readers[0].inputs[1:]:
                name = builder.fresh(value.name or "")
                copy = ir.val(name, const_value=ir.tensor(_constant(value), name=name))
                builder.graph.register_initializer(copy)
                node.replace_input_with(0, copy)


def _requantize(builder: OnnxBuilder, value: ir.Value, like: ir.Node) -> None:
    """Put ``value`` on the grid of the node ``like``, which it lies on or is about to."""
    grid, producer = like.inputs[1:], value.producer()
    uses = [use for use in value.uses() if use.node.op_type != Q or use.node.inputs[1:] != grid]
    if producer is None or not (uses or value.is_graph_output()):
        return
    builder.place = None
    codes = builder.emit(Q, f"{value.name}.codes", value, *grid)
    values = builder.emit(DQ, f"{value.name}.values", codes, *grid)
    values.type, values.shape = value.type, value.shape
    if value.is_graph_output():
        value.name, values.name = values.name, value.name
    value.replace_all_uses_with(values, replace_graph_outputs=True)
    made_by(codes, Q).replace_input_with(0, value)  # The new Q was one of those uses.


def _fold(builder: OnnxBuilder, node: ir.Node, values: np.ndarray) -> None:
    scale, zero = map(_constant, node.inputs[1:])
    limits = np.iinfo(zero.dtype)
    codes = np.clip(np.rint(values / scale) + int(zero), limits.min, limits.max).astype(zero.dtype)
    node.outputs[0].replace_all_uses_with(builder.constant(f"{node.name}.constant", codes))
    builder.graph.remove(node, safe=True)


def _code_number(builder: OnnxBuilder, node: ir.Node) -> None:
    for index in (1,) if node.op_type == "Div" else (0, 1):
        number, other = _constant(node.inputs[index]), _dequantizer(node.inputs[1 - index])
        if number is not None and number.size == 1 and other is not None:
            code, scale = integer_operands.of_number(1 / number.item() if node.op_type == "Div" else number.item())
            dtype = _constant(other.inputs[2]).dtype
            zero = 127 if code < 0 and dtype.kind == "u" else 0
            stored = builder.numbers(np.full(number.shape, code + zero), dtype)
            grid = builder.numbers(scale, np.float32), builder.numbers(zero, dtype)
            node.replace_input_with(index, builder.emit(DQ, "number.values", stored, *grid))
            node.op_type = "Mul" if node.op_type == "Div" else node.op_type


def _as_convolution(builder: OnnxBuilder, node: ir.Node, source: ir.Node) -> None:
    x, name, step = node.inputs[0], node.name or "batch_norm", float(_constant(source.inputs[1]))
    assert x is not None and x.shape is not None
    if len(x.shape) not in (3, 4):
        return
    weight, bias, mean, variance = (torch.tensor(_constant(value)) for value in node.inputs[1:])
    gain, offset = integer_operands.of_batch_norm(
        weight, bias, mean, variance, node.attributes.get_float("epsilon", 1e-5), step
    )

    def dequantized(part: str, codes: torch.Tensor, scale: torch.Tensor) -> ir.Value:
        tensors = {"codes": codes, "scale": scale, "zero_point": torch.zeros_like(scale, dtype=codes.dtype)}
        stored = (builder.constant(f"{name}.{part}.{key}", tensor) for key, tensor in tensors.items())
        return builder.emit(DQ, f"{name}.{part}", *stored, axis=0)

    kernel = dequantized("weight", gain.codes.view(-1, *[1] * (len(x.shape) - 1)), gain.scale)
    offsets = dequantized("bias", torch.round(offset / (gain.scale * step)).int(), gain.scale * step)
    node.outputs[0].replace_all_uses_with(builder.emit("Conv", name, x, kernel, offsets, group=len(offset)))
    builder.graph.remove(node, safe=True)
