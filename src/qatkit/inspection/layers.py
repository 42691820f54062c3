"""The weighted layers of a graph, each with its formats and with what the risks are judged from."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from qatkit.inspection import activations, weights
from qatkit.inspection.activations import Activation
from qatkit.inspection.formats import WeightFormat
from qatkit.inspection.graph import DEQUANTIZE, Graph, attribute, operand
from qatkit.inspection.names import layer_name
from qatkit.inspection.operators import OPERATORS, Operands


@dataclass(kw_only=True)
class WeightedNode:
    """One use of one weight. Its codes are summed up and not kept.

    Attributes:
        lineage: the values that the weight passes through, from the op back to the stored tensor.
        pair_sums: for codes that a uint8 × int8 kernel takes, how many pairs of neighbours can reach each sum.
        peaks: with one scale for the whole weight, each output channel's greatest distance from the zero point.
        bias: its codes, if it is int32.
    """

    name: str
    node: NodeProto
    operands: Operands
    lineage: list[str]
    weight: WeightFormat
    size: int
    scale: np.ndarray | None
    dequantize: NodeProto | None
    input: Activation
    output: Activation
    pair_sums: np.ndarray | None
    peaks: np.ndarray | None
    bias: np.ndarray | None
    bias_scale: np.ndarray | None

    @property
    def quantized(self) -> bool:
        return self.weight.granularity is not None


def find(graph: Graph) -> list[WeightedNode]:
    layers = []
    for node in graph.nodes:
        if node.op_type == "Attention" and not node.domain:
            continue  # The standard op of this name has no weights.
        for operands in OPERATORS.get(node.op_type, ()):
            of_constants = operands.input is not None and operand(node, operands.input) in graph.constants
            if not (of_constants and operands.weight == 0) and (weight := weights.read(graph, node, operands)):
                layers.append(_layer(graph, node, operands, weight))
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        layer.name += f" (use {seen[layer.name]})" if seen[layer.name] > 1 else ""
    return layers


def _layer(graph: Graph, node: NodeProto, operands: Operands, weight: weights.Weight) -> WeightedNode:
    lineage = graph.lineage(operand(node, operands.weight), weights.TO_STORAGE)
    rows, zero = weight.rows, weight.format.zero_point
    peaks = None
    if rows is not None and weight.format.granularity == "tensor" and isinstance(zero, int):
        peaks = np.maximum(rows.max(1) - zero, zero - rows.min(1))
    depthwise = operands.family == "conv" and rows is not None and _is_depthwise(graph, node, lineage, len(rows))
    prone = "uint8" if _weight_comes_first(node, operands) else "int8"
    paired = weight.format.type == prone and operands.family != "lookup" and not depthwise
    bias, bias_scale = _integer_bias(graph, node, operands)
    return WeightedNode(
        name=layer_name(graph, node, lineage[-1]),
        node=node,
        operands=operands,
        lineage=lineage,
        weight=weight.format,
        size=weight.size,
        scale=weight.scale,
        dequantize=weight.dequantize,
        input=activations.read_input(graph, node, operands),
        output=activations.read_output(graph, node, operands),
        pair_sums=_pair_sums(rows) if paired and rows is not None else None,
        peaks=peaks,
        bias=bias,
        bias_scale=bias_scale,
    )


def _weight_comes_first(node: NodeProto, operands: Operands) -> bool:
    """Whether the weight is the left operand of the kernel's product, which is the unsigned one of uint8 × int8."""
    return operands.weight == 0 or node.op_type == "ConvInteger"


def _is_depthwise(graph: Graph, node: NodeProto, lineage: list[str], outputs: int) -> bool:
    """Depthwise kernels widen each product, and add no pairs. ConvInteger has none."""
    tensor = graph.stored.get(lineage[-1])
    if tensor is None or node.op_type == "ConvInteger":
        return False
    return list(tensor.dims[1:2]) == [1] and attribute(node, "group", 1) == outputs


def _pair_sums(rows: np.ndarray) -> np.ndarray:
    """Count the pairs by the greatest |a × first + b × second| with a and b in [0, 1]."""
    even = rows.shape[1] // 2 * 2
    first, second = rows[:, 0:even:2], rows[:, 1:even:2]
    sums = np.maximum(np.abs(first + second), np.maximum(np.abs(first), np.abs(second)))
    return np.bincount(sums.reshape(-1), minlength=1)


def _integer_bias(graph: Graph, node: NodeProto, operands: Operands) -> tuple[np.ndarray | None, np.ndarray | None]:
    name, scale = operand(node, operands.bias), ""
    if node.op_type == "MatMul":
        sums = (reader for _, reader in graph.followers(node.output[0], 1) if reader.op_type == "Add")
        name = next((term for add in sums for term in add.input if term in graph.constants), "")
    if dequantize := graph.made_by(graph.lineage(name)[-1], DEQUANTIZE):
        name, scale = dequantize.input[:2]
    codes = graph.value(name)
    if codes is None or codes.dtype != np.int32 or not codes.size:
        return None, None
    return codes.astype(np.int64), graph.value(scale)
