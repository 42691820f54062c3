"""Why ONNX Runtime is likely to have left a layer with quantized weights in float, and what to do about it."""

from qatkit.inspection.dtypes import is_integer, width
from qatkit.inspection.layers import Kernel
from qatkit.inspection.onnx.graph import OnnxGraph, attribute, operand
from qatkit.inspection.onnx.layers import WeightedNode

_BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
_SMALLER = "Nothing, if a smaller file is the aim."


def float_cause(graph: OnnxGraph, layer: WeightedNode, kernel: Kernel) -> tuple[str, str]:
    """Return the cause and the advice. The first that applies is the one to remove first."""
    op, weight, given = layer.node.op_type, layer.weight, layer.input
    if kernel.op == "MatMulNBits":
        return (
            "MatMulNBits unpacks the weights to floats unless its accuracy_level is 4",
            "Quantize with accuracy_level=4 for int8 arithmetic, which is faster and slightly less exact.",
        )
    if not is_integer(weight.type):
        return f"the CPU has no kernels for {weight.type}", "Run the file on a GPU that has, or use int8 for the CPU."
    if layer.weight.dequantize is None:
        return "the weights are scaled by plain arithmetic, not by DequantizeLinear", "Export with Q/DQ nodes."
    if layer.positions.family == "lookup":
        return "the whole table is dequantized before the lookup", "Gather the codes, then dequantize those rows."
    if layer.positions.family == "recurrent" or op in ("ConvTranspose", "Einsum"):
        dynamic = " quantize_dynamic gives it an integer kernel." if op == "LSTM" else ""
        return f"there is no integer kernel for {op} in Q/DQ form", _SMALLER + dynamic
    if layer.lineage[-1] in graph.inputs:
        return (
            "the weights are also inputs of the graph, so may change",
            "Export with keep_initializers_as_inputs=False.",
        )
    if weight.granularity == "block":
        return _block_cause(graph, layer)
    if given.scaling is None:
        return "the input is not quantized", f"{_SMALLER} For speed, quantize the activations too."
    if not is_integer(given.type) or max(width(given.type), width(weight.type)) > 8:
        return f"there is no integer kernel for {given.type} × {weight.type}", "Use 8-bit integers for both."
    if min(width(given.type), width(weight.type)) < 8:
        return "the integer kernels take bytes, not 4-bit types", "Store the same codes as int8 or uint8."
    if given.scaling != "static":
        return "the input's scale is computed at run time", "Use static scales, or MatMulInteger."
    if layer.input.scale is not None and layer.input.scale.size > 1:
        return "the input has a scale per channel", "Use one scale for each activation."
    if not graph.made_by(operand(layer.node, layer.positions.input), "DequantizeLinear"):
        return (
            "another op stands between the input's DequantizeLinear and the layer",
            "Put Q/DQ right before the layer.",
        )
    if op == "MatMul" and kernel.op.endswith("Gemm"):
        return (
            "the MatMul is merged with the Add of its float bias",
            "Store the bias as int32, or put Q/DQ before the Add.",
        )
    between = layer.lineage[: layer.lineage.index(layer.weight.dequantize.output[0])]
    if not all(graph.made_by(name, "Transpose", "Identity") for name in between):  # These it moves out of the way.
        return "another op stands between the weight's DequantizeLinear and the layer", "Fold it into the stored codes."
    if layer.output.scaling is None and op not in ("MatMul", "Gemm"):  # Those two can return floats.
        return "the output is not quantized", "Put Q/DQ on the layer's output too; qatkit's onnxruntime target does."
    if operand(layer.node, layer.positions.bias) and layer.bias is None:
        return "the bias is not int32", "Store it as int32 at input scale × weight scale."
    if given.type == "int8":
        return "on x86, int8 activations with several readers are not turned into uint8", "Use uint8 activations."
    return "its Q/DQ nodes match no pattern that is fused", "Put Q/DQ right on each input and on the output."


def _block_cause(graph: OnnxGraph, layer: WeightedNode) -> tuple[str, str]:
    """Blocks reach an integer kernel only as MatMulNBits, whose pattern is strict."""
    assert layer.weight.dequantize is not None
    values = layer.weight.dequantize.output[0]
    plain = "Store the weight as [inputs, outputs] in blocks along axis 0, and feed it straight to a MatMul."
    if layer.weight.block_size not in _BLOCK_SIZES:
        return f"MatMulNBits takes no blocks of {layer.weight.block_size}", "Use a power of two from 16 to 512."
    if (
        values != layer.lineage[0]
        or attribute(layer.node, "transB")
        or attribute(layer.weight.dequantize, "axis", 1) != 0
    ):
        return "a weight in blocks that is transposed or reshaped does not become MatMulNBits", plain
    if len(graph.consumers[values]) > 1:
        return "a shared DequantizeLinear does not become MatMulNBits", "Give each layer its own."
    if layer.input.scaling is not None:
        return "a weight in blocks with a quantized input does not become MatMulNBits", "Leave the input in float."
    return f"this {layer.node.op_type} does not become MatMulNBits", plain
