"""The most readable name that a file has for a layer."""

import re

from onnx import NodeProto

from qatkit.inspection.graph import OnnxGraph

# What quantizers append to the names of weights and of nodes.
_SUFFIX = re.compile(r"(\.codes(_\d+)?|_quantized|_quant|(_DQ)?_Q\d|_matmul_Q\d|_Bnb4|_Transposed|_output_\d+|'+)+$")
# What exporters call the things that have no name.
_MADE_UP = re.compile(
    r"\d*|onnx::.*|node_.*|.*/Constant[_\d]*|/?(val|_val|const|Constant|permute|transpose|Transpose|t|view"
    r"|split|slice|unsqueeze|_to_copy|initializer|Conv|Gemm|MatMul|Gather)([_\d]*|_split_.*)"
)
_AFTER_A_PRODUCT = ("Cast", "Mul", "Reshape", "QuantizeLinear", "DequantizeLinear")


def layer_name(graph: OnnxGraph, node: NodeProto, weight: str) -> str:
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
