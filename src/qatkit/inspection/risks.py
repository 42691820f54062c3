"""What may make a file wrong, inaccurate or slow."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qatkit.inspection.causes import float_cause
from qatkit.inspection.cpu import Vnni
from qatkit.inspection.formats import width
from qatkit.inspection.graph import DEQUANTIZE, QUANTIZE, Graph, operand
from qatkit.inspection.kernels import Kernel
from qatkit.inspection.layers import WeightedNode

_INT16_MAX = 2**15 - 1
_BIAS_LIMIT = 0.99 * 2**31  # The products are added to the bias, so it need not be at the very end to overflow.
_BIAS_TOLERANCE = 2e-3  # Above the rounding of float16 scales.
_COLLAPSED_SHARE = 0.1
_THIS_CPU = {
    "yes": "This CPU has VNNI, so the error won't show here.",
    "no": "This CPU has no VNNI, so it is affected.",
    "not x86": "This CPU is not x86, so the error won't show here.",
    "unknown": "Whether this CPU has VNNI could not be told.",
}


@dataclass(frozen=True)
class Problem:
    kind: str
    affects: Literal["results", "accuracy", "speed", "size"]
    summary: str
    advice: str


@dataclass(frozen=True)
class Risk:
    """A problem, and the layers that have it, each with its own figures."""

    problem: Problem
    layers: dict[str, str]


_BAD_SCALE = Problem(
    "bad_scale",
    "results",
    "A scale is zero, negative or not finite, which gives NaN, loses the values or differs between runtimes.",
    "Calibrate again on real data, and look for NaN or all-zero tensors in the float model.",
)
_BIAS_AT_LIMIT = Problem(
    "bias_limit",
    "results",
    "An int32 bias is at its limit: it was probably clipped, and adding products to it can overflow.",
    "Raise the weight scale of those channels, whose weights are usually near zero, or prune them.",
)
_BIAS_SCALE = Problem(
    "bias_scale",
    "results",
    "A bias's scale is not input scale × weight scale. Integer kernels assume that it is, so a runtime "
    "either adds the wrong bias or leaves the layer in float.",
    "Quantize the bias again at input scale × weight scale.",
)
_COLLAPSED = Problem(
    "collapsed_channels",
    "accuracy",
    "One scale serves the whole weight, and leaves many output channels with only a few codes.",
    "Use a scale per channel, or equalize the channels first.",
)
_FLOAT_STORAGE = Problem(
    "float_storage",
    "size",
    "Weights are stored as floats and quantized on loading, so the file is no smaller for it.",
    "Fold each weight's QuantizeLinear into the file, or export integer weights.",
)


def _saturation(layer: WeightedNode, vnni: Vnni) -> Problem:
    remedy = "Store the weights as uint8, as qatkit does, or keep them within ±64 (reduce_range=True in ONNX Runtime)."
    if layer.weight.type == "uint8":
        remedy = "Use uint8 activations with these uint8 weights."
    return Problem(
        "saturation",
        "results",
        "On x86 without VNNI, uint8 × int8 kernels add pairs of products in 16 bits, and these weights can overflow "
        f"that. ONNX Runtime turns int8 Q/DQ activations into uint8 there. {_THIS_CPU[vnni]}",
        f"{remedy} The count of pairs is a worst case: compare the outputs on such a CPU.",
    )


def _stray_scales(graph: Graph) -> dict[str, str]:
    """Return the faulty scales of activations by name, since those of ops without weights do as much harm."""
    nodes = (n for n in graph.nodes if n.op_type in (QUANTIZE, DEQUANTIZE) and n.input[0] not in graph.constants)
    names = dict.fromkeys(operand(node, 1) for node in nodes)
    return {name: f"is {fault}" for name in names if (fault := _scale_fault(graph.value(name)))}


def assess(graph: Graph, layers: list[WeightedNode], kernels: list[Kernel | None], vnni: Vnni) -> list[Risk]:
    """Return the risks, the gravest first."""
    found: dict[Problem, dict[str, str]] = defaultdict(dict)
    for layer, kernel in zip(layers, kernels, strict=True):
        for problem, detail in _problems(graph, layer, kernel, vnni):
            found[problem][layer.name] = detail
    if strays := _stray_scales(graph):
        found[_BAD_SCALE] |= strays
    order = ("results", "accuracy", "speed", "size")
    return sorted((Risk(*item) for item in found.items()), key=lambda risk: order.index(risk.problem.affects))


def _problems(graph: Graph, layer: WeightedNode, kernel: Kernel | None, vnni: Vnni) -> Iterator[tuple[Problem, str]]:
    if not layer.quantized:
        return
    if detail := _overflowing_pairs(layer, kernel):
        yield _saturation(layer, vnni), detail
    if detail := _faulty_scales(layer):
        yield _BAD_SCALE, detail
    if layer.bias is not None and (count := int((np.abs(layer.bias) >= _BIAS_LIMIT).sum())):
        yield _BIAS_AT_LIMIT, f"{count} of {layer.bias.size} channels"
    if detail := _bias_mismatch(layer):
        yield _BIAS_SCALE, detail
    if detail := _collapsed_channels(layer):
        yield _COLLAPSED, detail
    if kernel is not None and not kernel.integer and kernel.op != "Constant":
        cause, advice = float_cause(graph, layer, kernel)
        yield Problem("runs_in_float", "speed", f"Quantized weights run in float. Likely cause: {cause}.", advice), ""
    if "float" in layer.weight.stored and width(layer.weight.stored) > width(layer.weight.type):
        yield _FLOAT_STORAGE, ""


def _overflowing_pairs(layer: WeightedNode, kernel: Kernel | None) -> str:
    given = layer.input.format
    if layer.pair_sums is None or layer.weight.granularity == "block":
        return ""
    if kernel is not None and (not kernel.integer or kernel.op == "MatMulNBits"):
        return ""
    # Only the Q/DQ form has its int8 activations turned into uint8.
    seen = "uint8" if given.type == "int8" and layer.operands.weight_grid is None else given.type
    if {seen, layer.weight.type} != {"uint8", "int8"}:
        return ""
    safe = _INT16_MAX // max(layer.input.top, 1) if seen == "uint8" else (_INT16_MAX + 1) // 128
    count = int(layer.pair_sums[safe + 1 :].sum())
    return f"{count:,} of {int(layer.pair_sums.sum()):,} pairs" if count else ""


def _scale_fault(scale: np.ndarray | None, *, any_sign: bool = False) -> str:
    if scale is None:
        return ""
    scale = scale.astype(np.float64)
    if not np.isfinite(scale).all():
        return "not finite"
    return "" if any_sign else "zero" if (scale == 0).any() else "negative" if (scale < 0).any() else ""


def _faulty_scales(layer: WeightedNode) -> str:
    # Quantizers sign a block's scale to put its peak on the code -8, and stored codes are never divided by it.
    blocks = layer.weight.granularity == "block" and "float" not in layer.weight.stored
    faults = {
        "weight": _scale_fault(layer.scale, any_sign=blocks),
        "input": _scale_fault(layer.input.scale),
        "output": _scale_fault(layer.output.scale),
    }
    return ", ".join(f"{role} scale is {fault}" for role, fault in faults.items() if fault)


def _bias_mismatch(layer: WeightedNode) -> str:
    given, steps, found = layer.input.scale, layer.scale, layer.bias_scale
    if given is None or steps is None or found is None or given.size != 1 or layer.weight.granularity == "block":
        return ""
    if found.size != steps.size and 1 not in (found.size, steps.size):
        return ""
    with np.errstate(all="ignore"):
        ratios = found.astype(np.float64).ravel() / (steps.astype(np.float64).ravel() * float(given.item()))
    ratios = ratios[np.isfinite(ratios) & (np.abs(ratios - 1) > _BIAS_TOLERANCE)]
    return f"{ratios[np.abs(ratios - 1).argmax()]:.4g} times the product" if ratios.size else ""


def _collapsed_channels(layer: WeightedNode) -> str:
    if layer.peaks is None or layer.weight.bits < 4 or layer.size < 4 * len(layer.peaks):
        return ""
    steps = 4 if layer.weight.bits > 5 else 1
    count = int((layer.peaks <= steps).sum())
    many = count >= _COLLAPSED_SHARE * len(layer.peaks)
    return f"{count} of {len(layer.peaks)} channels within ±{steps}" if many else ""
