"""Keeping ONNX Runtime from the graph optimizations that would change a file's results or lose its kernels."""

import onnx_ir as ir

from qatkit.deploy.writers.onnx.builder import OnnxBuilder

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

# Ops that ONNX Runtime merges into a layer, or moves a QuantizeLinear across.
_SEEN_THROUGH = frozenset({
    "Relu", "Clip", "BatchNormalization", "Add", "Mul", "Reshape", "Transpose", "MaxPool", "Slice",
    "Squeeze", "Unsqueeze",
})  # fmt: skip


def _producer(node: ir.Node, index: int) -> ir.Node | None:
    value = node.inputs[index]
    return None if value is None else value.producer()


def _follows_float_layer(node: ir.Node) -> bool:
    source = _producer(node, 0)
    while source is not None and source.op_type in _SEEN_THROUGH:
        source = _producer(source, 0)
    if source is None or source.op_type not in _PRODUCTS:
        return False
    if source.op_type == "MatMul":
        return _producer(source, 1) is None
    constants = (_producer(source, index) for index in range(1, len(source.inputs)))
    return any(constant is None or constant.op_type != "DequantizeLinear" for constant in constants)


def _is_blocked_product(node: ir.Node | None) -> bool:
    weight = _producer(node, 1) if node is not None and node.op_type == "MatMul" else None
    return weight is not None and weight.op_type == "DequantizeLinear" and "block_size" in weight.attributes


def _is_fp8(node: ir.Node | None, op: str) -> bool:
    zero = node.inputs[2] if node is not None and node.op_type == op and len(node.inputs) > 2 else None
    return zero is not None and zero.dtype is not None and zero.dtype.is_floating_point()


def _needs_barrier(node: ir.Node) -> bool:
    """Whether ONNX Runtime would merge ``node`` with what makes its first input, and be the worse for it."""
    source = _producer(node, 0) if node.inputs else None
    # It takes FP8 codes for integers: it drops a Relu before them, fails to load a Clip, and rounds biases to int32.
    if _is_fp8(node, "QuantizeLinear") or _is_fp8(source, "DequantizeLinear"):
        return True
    if node.op_type in _PRODUCTS and _is_fp8(_producer(node, 1), "DequantizeLinear"):
        return True
    if node.op_type == "QuantizeLinear":
        # It quantizes a float weight or bias that it finds between Q/DQ nodes.
        return _follows_float_layer(node)
    if node.op_type == "Add":
        # It makes a Gemm of a product of matrices and its bias, and a FusedGemm never becomes MatMulNBits.
        return _is_blocked_product(source) and len(node.outputs[0].shape or ()) == 2
    # Nor does a product whose input comes straight from a DequantizeLinear.
    return _is_blocked_product(node) and source is not None and source.op_type == "DequantizeLinear"


def add_barriers(writer: OnnxBuilder) -> None:
    """Keep nodes apart with a sum of one term, which ONNX Runtime does not see through."""
    for node in list(writer.graph):
        if _needs_barrier(node):
            writer.place = node
            node.replace_input_with(0, writer.emit("Sum", "kept_apart", node.inputs[0]))
        if node.op_type == "LayerNormalization" and (source := _producer(node, 0)) and source.op_type == "Add":
            source.op_type = "Sum"  # It would make a SkipLayerNormalization, which takes twice as long as the two.
