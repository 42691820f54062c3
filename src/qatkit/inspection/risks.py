"""What may make a file wrong, inaccurate or slow."""

import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from qatkit.inspection.dtypes import width
from qatkit.inspection.layers import Layer

Vnni = Literal["yes", "no", "not x86", "unknown"]
Affects = Literal["results", "accuracy", "speed", "size"]  # The gravest first.

_BIAS_LIMIT = 0.99 * 2**31  # The products are added to the bias, so it need not be at the very end to overflow.
_BIAS_TOLERANCE = 2e-3  # Above the rounding of float16 scales.
_COLLAPSED_SHARE = 0.1


class Risk(NamedTuple):
    kind: str
    affects: Affects
    summary: str
    advice: str


Risks = dict[Risk, dict[str, str]]
"""For each risk, the layers, ops or tensors that have it, with their figures."""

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
    "Fold the op that quantizes each weight into the file, or export integer weights.",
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


def runs_in_float(cause: str, advice: str) -> Risk:
    return Risk("runs_in_float", "speed", f"Quantized weights run in float. Likely cause: {cause}.", advice)


def assess(layers: Sequence[Layer], scales: Mapping[str, np.ndarray | None], own: Risks) -> Risks:
    """Return the risks that any file can have together with its format's ``own``, the gravest first.

    ``scales`` are those of the activations by name, since those of ops without weights do as much harm.
    """
    found: Risks = defaultdict(dict, own)
    for layer in (layer for layer in layers if layer.quantized):
        figures = {
            _BAD_SCALE: _faulty_scales(layer),
            _BIAS_AT_LIMIT: _full_biases(layer),
            _BIAS_SCALE: _bias_mismatch(layer),
            _COLLAPSED: _collapsed_channels(layer),
        }
        for risk in filter(figures.get, figures):
            found[risk][layer.name] = figures[risk]
        if "float" in layer.weight.stored and width(layer.weight.stored) > width(layer.weight.type):
            found[_FLOAT_STORAGE][layer.name] = ""
    found[_BAD_SCALE] |= {name: f"is {fault}" for name, scale in scales.items() if (fault := _scale_fault(scale))}
    gravest_first = sorted(found, key=lambda risk: get_args(Affects).index(risk.affects))
    return {risk: found[risk] for risk in gravest_first if found[risk]}


def _scale_fault(scale: np.ndarray | None, *, any_sign: bool = False) -> str:
    if scale is None:
        return ""
    scale = scale.astype(np.float64)
    if not np.isfinite(scale).all():
        return "not finite"
    return "" if any_sign else "zero" if (scale == 0).any() else "negative" if (scale < 0).any() else ""


def _faulty_scales(layer: Layer) -> str:
    # Quantizers sign a block's scale to put its peak on the code -8, and stored codes are never divided by it.
    blocks = layer.weight.granularity == "block" and "float" not in layer.weight.stored
    faults = {
        "weight": _scale_fault(layer.weight.scale, any_sign=blocks),
        "input": _scale_fault(layer.input.scale),
        "output": _scale_fault(layer.output.scale),
    }
    return ", ".join(f"{role} scale is {fault}" for role, fault in faults.items() if fault)


def _full_biases(layer: Layer) -> str:
    if layer.bias is None or layer.bias.dtype != np.int32:
        return ""
    count = int((np.abs(layer.bias.astype(np.int64)) >= _BIAS_LIMIT).sum())
    return f"{count} of {layer.bias.size} channels" if count else ""


def _bias_mismatch(layer: Layer) -> str:
    given, steps, found = layer.input.scale, layer.weight.scale, layer.bias_scale
    if given is None or steps is None or found is None or given.size != 1 or layer.weight.granularity == "block":
        return ""
    if found.size != steps.size and 1 not in (found.size, steps.size):
        return ""
    with np.errstate(all="ignore"):
        ratios = found.astype(np.float64).ravel() / (steps.astype(np.float64).ravel() * float(given.item()))
    ratios = ratios[np.isfinite(ratios) & (np.abs(ratios - 1) > _BIAS_TOLERANCE)]
    return f"{ratios[np.abs(ratios - 1).argmax()]:.4g} times the product" if ratios.size else ""


def _collapsed_channels(layer: Layer) -> str:
    if layer.peaks is None or layer.weight.bits < 4 or layer.weight.size < 4 * len(layer.peaks):
        return ""
    steps = 4 if layer.weight.bits > 5 else 1
    count = int((layer.peaks <= steps).sum())
    many = count >= _COLLAPSED_SHARE * len(layer.peaks)
    return f"{count} of {len(layer.peaks)} channels within ±{steps}" if many else ""
