"""The weighted layers of a graph, each with its formats and with what the risks are judged from."""

import re
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from qatkit.inspection.layers import Layer, number_uses
from qatkit.inspection.onnx import activations, weights
from qatkit.inspection.onnx.graph import DEQUANTIZE, OnnxGraph, attribute, operand
from qatkit.inspection.onnx.operators import OPERATORS, Positions

# What quantizers append to the names of weights and of nodes.
_SUFFIX = re.compile(r"(\.codes(_\d+)?|_quantized|_quant|(_DQ)?_Q\d|_matmul_Q\d|_Bnb4|_Transposed|_output_\d+|'+)+$")
# What exporters call the things that have no name.
_MADE_UP = re.compile(
    r"\d*|onnx::.*|node_.*|.*/Constant[_\d]*|/?(val|_val|const|Constant|permute|transpose|Transpose|t|view"
    r"|split|slice|unsqueeze|_to_copy|initializer|Conv|Gemm|MatMul|Gather)([_\d]*|_split_.*)"
)
_AFTER_A_PRODUCT = ("Cast", "Mul", "Reshape", "QuantizeLinear", "DequantizeLinear")


@dataclass(kw_only=True)
class WeightedNode(Layer):
    """A layer with its place in the graph.

    Attributes:
        lineage: the values that the weight passes through, from the op back to the stored tensor.
        pair_sums: for codes that a uint8 × int8 kernel takes, how many pairs of neighbours can reach each sum.
    """

    node: NodeProto
    positions: Positions
    lineage: list[str]
    weight: weights.OnnxWeight
    pair_sums: np.ndarray | None = None


def weighted_nodes(graph: OnnxGraph) -> list[WeightedNode]:
    layers = []
    for node in graph.nodes:
        if node.op_type == "Attention" and not node.domain:
            continue  # The standard op of this name has no weights.
        for where in OPERATORS.get(node.op_type, ()):
            of_constants = where.input is not None and operand(node, where.input) in graph.constants
            if not (of_constants and where.weight == 0) and (weight := weights.read_weight(graph, node, where)):
                layers.append(_layer(graph, node, where, weight))
    number_uses(layers)
    return layers


def _layer(graph: OnnxGraph, node: NodeProto, where: Positions, weight: weights.OnnxWeight) -> WeightedNode:
    lineage = graph.lineage(operand(node, where.weight), weights.TO_STORAGE)
    layer = WeightedNode(
        name=_readable_name(graph, node, lineage[-1]),
        op=node.op_type,
        weight=weight,
        input=activations.read_input(graph, node, where),
        output=activations.read_output(graph, node, where),
        node=node,
        positions=where,
        lineage=lineage,
    )
    if layer.quantized:
        layer.bias, layer.bias_scale = _integer_bias(graph, layer)
    rows, weight.rows = weight.rows, None
    if rows is None:
        return layer
    layer.note_peaks(rows)
    # The left operand of a kernel's product is the unsigned one of uint8 × int8.
    prone = "uint8" if where.weight == 0 or node.op_type == "ConvInteger" else "int8"
    depthwise = where.family == "conv" and _is_depthwise(graph, node, lineage, len(rows))
    if weight.type == prone and where.family != "lookup" and not depthwise:
        layer.pair_sums = _pair_sums(rows)
    return layer


def _readable_name(graph: OnnxGraph, node: NodeProto, weight: str) -> str:
    """Prefer the parameter's name. Exporters lose it when they transpose a weight, but keep that of its bias."""
    weight, label = _SUFFIX.sub("", weight), _SUFFIX.sub("", node.name)
    for name in (weight, _module_of_bias(graph, node), _module_in_notes(node), label):
        if not _MADE_UP.fullmatch(name):
            return name
    return label or weight or node.op_type


def _module_of_bias(graph: OnnxGraph, node: NodeProto) -> str:
    names = list(node.input)
    for _, reader in graph.followers(node.output[0], 5):
        if reader.op_type not in _AFTER_A_PRODUCT:
            names += reader.input if reader.op_type in ("Add", "QLinearAdd") else ()
            break
    constants = (graph.lineage(name, ("DequantizeLinear",))[-1] for name in names if name in graph.constants)
    stems = (_SUFFIX.sub("", name) for name in constants)
    return next((stem[: -len(".bias")] for stem in stems if stem.endswith((".bias", "_bias"))), "")


def _module_in_notes(node: NodeProto) -> str:
    """PyTorch's exporter lists the modules around a node, outermost first, and then the call."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    return scopes[-2] if len(scopes) > 1 else ""


def _is_depthwise(graph: OnnxGraph, node: NodeProto, lineage: list[str], outputs: int) -> bool:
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


def _integer_bias(graph: OnnxGraph, layer: WeightedNode) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the codes of a bias that is int32, and their scale."""
    node = layer.node
    name, scale = operand(node, layer.positions.bias), ""
    if node.op_type == "MatMul":
        sums = (reader for _, reader in graph.followers(node.output[0], 1) if reader.op_type == "Add")
        name = next((term for add in sums for term in add.input if term in graph.constants), "")
    if dequantize := graph.made_by(graph.lineage(name)[-1], DEQUANTIZE):
        name, scale = dequantize.input[:2]
    codes = graph.value(name)
    if codes is None or codes.dtype != np.int32 or not codes.size:
        return None, None
    return codes, graph.value(scale)
