"""Keeping ONNX Runtime from the graph optimizations that would change a file's results or lose its kernels."""

import onnx_ir as ir

from qatkit.deploy.writers.onnx.builder import DQ, OnnxBuilder, Q, made_by

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

# Ops that ONNX Runtime merges into a layer, or moves a QuantizeLinear across.
_SEEN_THROUGH = frozenset({
    "Relu", "Clip", "BatchNormalization", "Add", "Mul", "Reshape", "Transpose", "MaxPool", "Slice",
    "Squeeze", "Unsqueeze",
})  # fmt: skip


def _follows_float_layer(x: ir.Value | None) -> bool:
    while source := made_by(x, *_SEEN_THROUGH):
        x = source.inputs[0]
    if (layer := made_by(x, *_PRODUCTS)) is None:
        return False
    if layer.op_type == "MatMul":
        return layer.inputs[1].producer() is None
    return not all(made_by(constant, DQ) for constant in layer.inputs[1:])


def _is_blocked_product(node: ir.Node | None) -> bool:
    weight = made_by(node.inputs[1], DQ) if node is not None and node.op_type == "MatMul" else None
    return weight is not None and "block_size" in weight.attributes


def _is_fp8(node: ir.Node | None) -> bool:
    zero = node.inputs[2] if node is not None and len(node.inputs) > 2 else None
    return zero is not None and zero.dtype is not None and zero.dtype.is_floating_point()


def _needs_barrier(node: ir.Node) -> bool:
    """Whether ONNX Runtime would merge ``node`` with what makes its first input, and be the worse for it."""
    x = node.inputs[0] if node.inputs else None
    # It takes FP8 codes for integers: it drops a Relu before them, fails to load a Clip, and rounds biases to int32.
    if _is_fp8(made_by(x, DQ)) or (node.op_type in _PRODUCTS and _is_fp8(made_by(node.inputs[1], DQ))):
        return True
    if node.op_type == Q:
        # It also quantizes a float weight or bias that it finds between Q/DQ nodes.
        return _is_fp8(node) or _follows_float_layer(x)
    if node.op_type == "Add":
        # It makes a Gemm of a product of matrices and its bias, and a FusedGemm never becomes MatMulNBits.
        return _is_blocked_product(made_by(x, "MatMul")) and len(node.outputs[0].shape or ()) == 2
    # Nor does a product whose input comes straight from a DequantizeLinear.
    return _is_blocked_product(node) and made_by(x, DQ) is not None


def add_barriers(writer: OnnxBuilder) -> None:
    """Keep nodes apart with a sum of one term, which ONNX Runtime does not see through."""
    for node in list(writer.graph):
        if _needs_barrier(node):
            writer.place = node
            node.replace_input_with(0, writer.emit("Sum", "kept_apart", node.inputs[0]))
        if node.op_type == "LayerNormalization" and (source := made_by(node.inputs[0], "Add")):
            source.op_type = "Sum"  # It would make a SkipLayerNormalization, which takes twice as long as the two.
