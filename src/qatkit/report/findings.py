"""What ``report`` returns."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from qatkit.passes.recipe import Rule
from qatkit.support.printing import printable

_PRINTED_LAYERS = 5


def error_in_decibels(error: float) -> float:
    """Return the signal-to-noise ratio for a relative RMS error."""
    return -20 * math.log10(error) if error else math.inf


def format_decibels(snr: float) -> str:
    return f"{snr:.1f} dB" if math.isfinite(snr) else "exact" if snr > 0 else "not finite"


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """One quantized tensor, as the float model computes it.

    Attributes:
        name: its quantizer's, as in ``qatkit.quantizers``.
        role: ``"input"``, ``"weight"`` or ``"output"``.
        format: the format in words.
        snr: the signal-to-noise ratio in dB of the tensor itself.
        clipped: the share of its values that lie more than half a step outside the range.
        unit: that of ``range`` and ``edges``: ``"value"``, or ``"step"`` where parts have scales of their own.
        range: the least and the greatest level.
        edges: those of the histogram's bins, one more than ``counts``.
    """

    name: str
    role: str
    bits: int
    format: str
    snr: float
    clipped: float
    unit: str
    range: tuple[float, float]
    edges: tuple[float, ...] = field(repr=False)
    counts: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One op with quantizers.

    Attributes:
        name: its site's: the module's path, the kind of op, and its index within the module.
        damage: the relative RMS error of the model's outputs when this layer alone is quantized.
        share: its part in the sum of all layers' squared damage.
    """

    name: str
    damage: float
    share: float
    tensors: tuple[TensorReport, ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    """Where the error comes from. Print it for a summary.

    Attributes:
        path: the page, if one was written.
        model: the name of the model's class.
        batches: how many were measured.
        error: the relative RMS error of the outputs against the float model's.
        snr: the same in dB.
        layers: worst first.
        float_layers: each weighted op that is not quantized, with the reason.
        float_ops: each kind of op without weights that stays in float among integer ones, with the reason.
        advice: what to do next, in sentences.
        rules: the same for ``prepare(fresh_model, example, recipe, rules=[*your_rules, *rules])``.
        is_estimated: whether the layers' damage is estimated from the Hessian, as for a language model's runtime. Their
            shares are then those of the KL divergence, and their squared damage adds up to the model's squared error.
        divergence: for such a model, the mean KL divergence of its next token from the float model's.
    """

    path: Path | None
    model: str
    batches: int
    error: float
    snr: float
    layers: tuple[LayerReport, ...] = field(repr=False)
    float_layers: dict[str, str]
    advice: tuple[str, ...]
    rules: tuple[Rule, ...]
    float_ops: dict[str, str] = field(default_factory=dict)
    is_estimated: bool = False
    divergence: float | None = None

    def __str__(self) -> str:
        divergence = "" if self.divergence is None else f", KL divergence {self.divergence:.3g}"
        lines = [str(self.path or self.model), f"  outputs  {format_decibels(self.snr)} against float{divergence}"]
        for layer in self.layers[:_PRINTED_LAYERS]:
            alone = format_decibels(error_in_decibels(layer.damage))
            lines.append(f"  {layer.share:6.1%}   {layer.name} ({alone} alone)")
        lines += [f"  next     {sentence}" for sentence in self.advice]
        return "\n".join(map(printable, lines))
