"""Attention, however the model spells it, as ONNX Runtime's one op for it."""

from typing import Any, NamedTuple

import onnx_ir as ir

from qatkit.deploy.writers.onnx.builder import OnnxBuilder, made_by

_SWAP_HEADS, _SWAP_LAST = [0, 2, 1, 3], [0, 1, 3, 2]


class _Attention(NamedTuple):
    """``result = softmax(scale * query @ keys + Σ biases) @ values``, on ``[batch, heads, ., .]``."""

    query: Any
    keys: Any
    values: Any
    scale: float
    biases: list[Any]
    result: Any


def _only_user(value: Any) -> ir.Node | None:
    users = [node for node in value.consumers() if node.op_type != "Shape"]
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def _scores(value: Any) -> tuple[ir.Node, float, list[ir.Value]] | None:
    """Follow the input of a softmax back to a product, through sums with biases and, before those, factors."""
    node = made_by(value, "MatMul", "Add", "Mul", "Div")
    if node is None or _only_user(value) is None:
        return None
    if node.op_type == "MatMul":
        return node, 1.0, []
    for main, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op_type != "Div")]:
        if (found := _scores(main)) is None:
            continue
        if node.op_type == "Add":
            return found[0], found[1], [*found[2], other]
        number = ir.convenience.get_const_tensor(other)
        if number is not None and number.size == 1 and not found[2] and (factor := number.numpy().item()):
            return found[0], found[1] * factor ** (1 if node.op_type == "Mul" else -1), []
    return None


def _match(softmax: ir.Node) -> _Attention | None:
    mixing, scores = _only_user(softmax.outputs[0]), _scores(softmax.inputs[0])
    if softmax.attributes.get_int("axis", -1) not in (-1, 3) or scores is None or mixing is None:
        return None
    if mixing.op_type != "MatMul" or mixing.inputs[0] is not softmax.outputs[0]:
        return None
    operands: list[Any] = [*scores[0].inputs, mixing.inputs[1], mixing.outputs[0]]
    for x in operands:
        if x.shape is None or len(x.shape) != 4 or x.dtype != ir.DataType.FLOAT or made_by(x, "DequantizeLinear"):
            return None
    query, keys, values, result = operands
    fits = all(x.shape[:2] == query.shape[:2] for x in operands) and values.shape[3] == query.shape[3]
    is_static = isinstance(query.shape[1], int) and isinstance(query.shape[3], int)
    return _Attention(query, keys, values, *scores[1:], result) if fits and is_static else None


def _transposed(builder: OnnxBuilder, x: ir.Value, order: list[int]) -> ir.Value:
    while (node := made_by(x, "Transpose")) and "perm" in node.attributes:
        x, order = node.inputs[0], [node.attributes["perm"].as_ints()[axis] for axis in order]
    return x if order == sorted(order) else builder.emit("Transpose", "heads", x, perm=order)


def _used_by(x: Any, op: str) -> Any:
    return node if (node := _only_user(x)) is not None and node.op_type == op and node.inputs[0] is x else None


def _joined(builder: OnnxBuilder, x: Any, features: int) -> ir.Value:
    """Return ``[batch, length, features]`` for ``[batch, heads, length, .]``: what the model has split, if it did."""
    x = _transposed(builder, x, _SWAP_HEADS)
    whole = split.inputs[0] if (split := made_by(x, "Reshape")) else None
    if whole is not None and x.shape is not None and whole.shape == (*x.shape[:2], features):
        return whole
    return builder.emit("Reshape", "joined_heads", x, builder.numbers([0, 0, features]))


def _fuse(builder: OnnxBuilder, found: _Attention, biases: dict[Any, ir.Value]) -> None:
    emit, (batch, heads, length, width) = builder.emit, found.query.shape
    result, gain = found.result, None
    if (node := _used_by(result, "Mul")) and node.inputs[1].shape in ((n, 1, length, 1) for n in (1, batch)):
        result, gain = node.outputs[0], node.inputs[1]
    builder.place = result.producer()
    query = _joined(builder, found.query, heads * width)
    keys, values = _transposed(builder, found.keys, _SWAP_LAST), found.values
    if made_by(keys, "Transpose") and made_by(values, "Transpose"):  # Or else a cache, which the op reads as it is.
        keys, values = (_joined(builder, x, heads * width) for x in (keys, values))
    key = *found.biases, str(length), str(found.values.shape[2])
    if found.biases and (key not in biases or "None" in key):  # The op broadcasts only over batch and heads.
        bias = found.biases[0] if len(found.biases) == 1 else emit("Sum", "attention_bias", *found.biases)
        sides = (emit("Shape", "side", x, start=-2, end=-1) for x in (query, values))
        biases[key] = emit(
            "Expand", "attention_bias", bias, emit("Concat", "sides", builder.numbers([1, 1]), *sides, axis=0)
        )
    operands = query, keys, values, None, None, biases.get(key)
    y = emit("ort.MultiHeadAttention", "attention", *operands, num_heads=heads, scale=found.scale)
    y = y if gain is None else emit("Mul", "attention", y, emit("Squeeze", "gain", gain, builder.numbers([1])))
    if (same := _used_by(result, "Reshape")) and same.outputs[0].shape == result.shape:
        result = same.outputs[0]
    back = _used_by(result, "Transpose")
    merge = back and list(back.attributes.get_ints("perm", ())) == _SWAP_HEADS and _used_by(back.outputs[0], "Reshape")
    if merge and merge.outputs[0].shape == (batch, length, heads * width):
        result = merge.outputs[0]
    else:
        y = emit(
            "Transpose", "heads", emit("Reshape", "heads", y, builder.numbers([0, 0, heads, width])), perm=_SWAP_HEADS
        )
    y.type, y.shape = result.type, result.shape
    y.name, result.name = result.name, y.name  # Verification may know it by its name.
    result.replace_all_uses_with(y, replace_graph_outputs=True)


def fuse_attention(builder: OnnxBuilder) -> None:
    biases: dict[Any, ir.Value] = {}
    for node in list(builder.graph):
        if node.op_type == "Softmax" and (found := _match(node)):
            _fuse(builder, found, biases)
