"""TensorRT's rules for explicit quantization, checked on a written file."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from qatkit.targets.tensorrt import TARGET

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm")
_READS_SHAPE = ("Shape", "Size")


def sentences(path: Path) -> Iterator[tuple[str, str]]:
    return ((node, f"it breaks a rule of TensorRT, as {node} {fault}") for node, fault in violations(path))


def violations(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the name of each node that breaks a rule, with what it does wrong."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    codes = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    codes |= {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}

    def source(node: NodeProto | None, index: int, *kinds: str) -> NodeProto | None:
        found = producers.get(node.input[index]) if node is not None and index < len(node.input) else None
        return found if found is not None and found.op_type in kinds else None

    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            yield from ((node.name, fault) for fault in _grid_faults(node, constants, path.parent))
        elif node.op_type not in _READS_SHAPE and codes.intersection(node.input):
            yield node.name, f"applies {node.op_type} to integer codes"
        if node.op_type in _WEIGHTED and source(node, 2, "DequantizeLinear"):
            yield node.name, "has a quantized bias"
        if node.op_type in ("BatchNormalization", "Relu"):
            before = source(source(node, 0, "DequantizeLinear"), 0, "QuantizeLinear")
            # A tensor that a weighted op reads as well is quantized for that op's sake.
            shared = sum(node.input[0] in other.input for other in graph.node) > 1
            if not shared and source(before, 0, "Conv", "ConvTranspose", "BatchNormalization"):
                yield node.name, "is cut off from its convolution by Q/DQ"


def _grid_faults(node: NodeProto, constants: dict[str, TensorProto], folder: Path) -> Iterator[str]:
    if not all(name in constants for name in node.input[1:]):
        yield "has a scale or zero point that is no constant"
        return
    scale, *zero = (constants[name] for name in node.input[1:])
    typed = zero or [constants[name] for name in node.input[:1] if name in constants]
    options = {attribute.name: attribute.i for attribute in node.attribute}
    if blocked := options.get("block_size"):
        if blocked not in (TARGET.block_sizes or ()):
            yield f"has blocks of {blocked}"
        if node.input[0] in constants and constants[node.input[0]].dims[options.get("axis", 1)] % blocked:
            yield "has a block that is not whole"
    wanted = (TensorProto.INT4,) if blocked else (TensorProto.INT8, TensorProto.FLOAT8E4M3FN)
    if not typed or typed[0].data_type not in wanted:
        yield f"has codes that are not {' or '.join(TensorProto.DataType.Name(kind).lower() for kind in wanted)}"
    if zero and numpy_helper.to_array(zero[0], str(folder)).astype(int).any():
        yield "has a zero point other than 0"
    if not (numpy_helper.to_array(scale, str(folder)) > 0).all():
        yield "has a scale that is not positive"
