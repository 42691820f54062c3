"""The risks that come from ONNX Runtime's kernels."""

from collections import defaultdict

from qatkit.inspection import risks
from qatkit.inspection.onnx.causes import float_cause
from qatkit.inspection.onnx.graph import DEQUANTIZE, QUANTIZE, OnnxGraph, operand
from qatkit.inspection.onnx.layers import WeightedNode
from qatkit.inspection.risks import Risk, Risks, Vnni

_INT16_MAX = 2**15 - 1
_THIS_CPU = {
    "yes": "This CPU has VNNI, so the error won't show here.",
    "no": "This CPU has no VNNI, so it is affected.",
    "not x86": "This CPU is not x86, so the error won't show here.",
    "unknown": "Whether this CPU has VNNI could not be told.",
}


def assess(graph: OnnxGraph, layers: list[WeightedNode], cpu: Vnni) -> Risks:
    own: Risks = defaultdict(dict)
    for layer in layers:
        if pairs := _overflowing_pairs(layer):
            own[_saturation(layer, cpu)][layer.name] = pairs
        if layer.kernel and layer.runs_in_float:
            own[risks.runs_in_float(*float_cause(graph, layer, layer.kernel))][layer.name] = ""
    nodes = (n for n in graph.nodes if n.op_type in (QUANTIZE, DEQUANTIZE) and n.input[0] not in graph.constants)
    names = dict.fromkeys(operand(node, 1) for node in nodes)
    return risks.assess(layers, {name: graph.value(name) for name in names}, own)


def _saturation(layer: WeightedNode, cpu: Vnni) -> Risk:
    remedy = "Store the weights as uint8, or keep them within ±64 (reduce_range=True in ONNX Runtime)."
    if layer.weight.type == "uint8":
        remedy = "Use uint8 activations with these uint8 weights."
    return Risk(
        "saturation",
        "results",
        "On x86 without VNNI, uint8 × int8 kernels add pairs of products in 16 bits, and these weights can overflow "
        f"that. ONNX Runtime turns int8 Q/DQ activations into uint8 there. {_THIS_CPU[cpu]}",
        f"{remedy} The count of pairs is a worst case: compare the outputs on such a CPU.",
    )


def _overflowing_pairs(layer: WeightedNode) -> str:
    given, kernel = layer.input, layer.kernel
    if layer.pair_sums is None or layer.weight.granularity == "block":
        return ""
    if kernel is not None and (not kernel.integer or kernel.op == "MatMulNBits"):
        return ""
    # Only the Q/DQ form has its int8 activations turned into uint8.
    seen = "uint8" if given.type == "int8" and layer.positions.weight_grid is None else given.type
    if {seen, layer.weight.type} != {"uint8", "int8"}:
        return ""
    safe = _INT16_MAX // max(layer.input.top, 1) if seen == "uint8" else (_INT16_MAX + 1) // 128
    count = int(layer.pair_sums[safe + 1 :].sum())
    return f"{count:,} of {int(layer.pair_sums.sum()):,} pairs" if count else ""
