"""What may make a file wrong, inaccurate or slow."""

import platform
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from qatkit.inspection.causes import float_cause
from qatkit.inspection.dtypes import width
from qatkit.inspection.graph import DEQUANTIZE, QUANTIZE, OnnxGraph, operand
from qatkit.inspection.layers import WeightedNode, integer_bias

Vnni = Literal["yes", "no", "not x86", "unknown"]
Affects = Literal["results", "accuracy", "speed", "size"]  # The gravest first.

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


class Risk(NamedTuple):
    kind: str
    affects: Affects
    summary: str
    advice: str


_BAD_SCALE = Risk(
    "bad_scale",
    "results",
    "A scale is zero, negative or not finite, which gives NaN, loses the values or differs between runtimes.",
    "Calibrate again on real data, and look for NaN or all-zero tensors in the float model.",
)
_BIAS_AT_LIMIT = Risk(
    "bias_limit",
    "results",
    "An int32 bias is at its limit: it was probably clipped, and adding products to it can overflow.",
    "Raise the weight scale of those channels, whose weights are usually near zero, or prune them.",
)
_BIAS_SCALE = Risk(
    "bias_scale",
    "results",
    "A bias's scale is not input scale × weight scale. Integer kernels assume that it is, so a runtime "
    "either adds the wrong bias or leaves the layer in float.",
    "Quantize the bias again at input scale × weight scale.",
)
_COLLAPSED = Risk(
    "collapsed_channels",
    "accuracy",
    "One scale serves the whole weight, and leaves many output channels with only a few codes.",
    "Use a scale per channel, or equalize the channels first.",
)
_FLOAT_STORAGE = Risk(
    "float_storage",
    "size",
    "Weights are stored as floats and quantized on loading, so the file is no smaller for it.",
    "Fold each weight's QuantizeLinear into the file, or export integer weights.",
)


def vnni() -> Vnni:
    """Whether this CPU has VNNI. On x86 without it, integer kernels add pairs of products in 16 bits."""
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64", "x86", "i386", "i686"):
        return "not x86" if machine else "unknown"
    try:
        flags = set(Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace").split())
    except OSError:
        return "unknown"
    return "yes" if flags & {"avx_vnni", "avx512_vnni"} else "no" if "sse2" in flags else "unknown"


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


def _stray_scales(graph: OnnxGraph) -> dict[str, str]:
    """Return the faulty scales of activations by name, since those of ops without weights do as much harm."""
    nodes = (n for n in graph.nodes if n.op_type in (QUANTIZE, DEQUANTIZE) and n.input[0] not in graph.constants)
    names = dict.fromkeys(operand(node, 1) for node in nodes)
    return {name: f"is {fault}" for name in names if (fault := _scale_fault(graph.value(name)))}


def assess(graph: OnnxGraph, layers: list[WeightedNode], cpu: Vnni) -> dict[Risk, dict[str, str]]:
    """Return the risks, the gravest first, each with the layers that have it and their figures."""
    found: dict[Risk, dict[str, str]] = defaultdict(dict)
    for layer in (layer for layer in layers if layer.quantized):
        bias, bias_scale = integer_bias(graph, layer)
        full = 0 if bias is None else int((np.abs(bias) >= _BIAS_LIMIT).sum())
        figures = {
            _saturation(layer, cpu): _overflowing_pairs(layer),
            _BAD_SCALE: _faulty_scales(layer),
            _BIAS_AT_LIMIT: f"{full} of {bias.size} channels" if bias is not None and full else "",
            _BIAS_SCALE: _bias_mismatch(layer, bias_scale),
            _COLLAPSED: _collapsed_channels(layer),
        }
        for risk in filter(figures.get, figures):
            found[risk][layer.name] = figures[risk]
        if layer.kernel is not None and not layer.kernel.integer and layer.kernel.op != "Constant":
            cause, advice = float_cause(graph, layer, layer.kernel)
            summary = f"Quantized weights run in float. Likely cause: {cause}."
            found[Risk("runs_in_float", "speed", summary, advice)][layer.name] = ""
        if "float" in layer.weight.stored and width(layer.weight.stored) > width(layer.weight.type):
            found[_FLOAT_STORAGE][layer.name] = ""
    if strays := _stray_scales(graph):
        found[_BAD_SCALE] |= strays
    return dict(sorted(found.items(), key=lambda item: get_args(Affects).index(item[0].affects)))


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
        "weight": _scale_fault(layer.weight.scale, any_sign=blocks),
        "input": _scale_fault(layer.input.scale),
        "output": _scale_fault(layer.output.scale),
    }
    return ", ".join(f"{role} scale is {fault}" for role, fault in faults.items() if fault)


def _bias_mismatch(layer: WeightedNode, found: np.ndarray | None) -> str:
    given, steps = layer.input.scale, layer.weight.scale
    if given is None or steps is None or found is None or given.size != 1 or layer.weight.granularity == "block":
        return ""
    if found.size != steps.size and 1 not in (found.size, steps.size):
        return ""
    with np.errstate(all="ignore"):
        ratios = found.astype(np.float64).ravel() / (steps.astype(np.float64).ravel() * float(given.item()))
    ratios = ratios[np.isfinite(ratios) & (np.abs(ratios - 1) > _BIAS_TOLERANCE)]
    return f"{ratios[np.abs(ratios - 1).argmax()]:.4g} times the product" if ratios.size else ""


def _collapsed_channels(layer: WeightedNode) -> str:
    if layer.peaks is None or layer.weight.bits < 4 or layer.weight.size < 4 * len(layer.peaks):
        return ""
    steps = 4 if layer.weight.bits > 5 else 1
    count = int((layer.peaks <= steps).sum())
    many = count >= _COLLAPSED_SHARE * len(layer.peaks)
    return f"{count} of {len(layer.peaks)} channels within ±{steps}" if many else ""
