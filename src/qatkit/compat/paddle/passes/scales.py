"""Thresholds by tensor, which Paddle calls scales: the user's, a graph's, and new quantizers that start from them."""

from collections.abc import Mapping
from typing import Any

import torch

from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer, InitialState
from qatkit.compat.paddle.layers.threshold import OBSERVER, QDQ, ThresholdQuantizer
from qatkit.compat.paddle.ops.arguments import check_bits, check_rate
from qatkit.compat.paddle.ops.thresholds import INITIAL_SCALE
from qatkit.formats.format import Role
from qatkit.passes.flow import input_quantizers
from qatkit.passes.graph import Graph
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.dataflow import Value
from qatkit.support.checks import check_bool
from qatkit.support.errors import QuantizationError


class MovingAverages:
    """Makes a pass's quantizers or observers, each with one threshold that is a moving average."""

    def __init__(
        self, owner: str, bits: int = 8, rate: float = 0.9, is_test: bool | None = True, spelling: str = QDQ
    ) -> None:
        check_bits(owner, "quant_bits", bits)
        check_rate(owner, rate)
        check_bool(owner, "is_test", is_test, optional=True)
        self.bits, self.rate, self.is_test, self.spelling = bits, rate, is_test, spelling

    def make(self, name: str, x: Value, threshold: float | None = None, observes: bool = False) -> ThresholdQuantizer:
        default = InitialState(1.0 if self.spelling == OBSERVER else INITIAL_SCALE)
        # A given threshold also seeds the sum of the moving average, which would otherwise forget it at once.
        initial = default if threshold is None else InitialState(threshold, 1.0, threshold)
        settings: dict[str, Any] = {"bits": self.bits, "round_type": int(self.spelling != QDQ), "rate": self.rate}
        rule = AbsMaxQuantizer("moving_average_abs_max", initial=initial, observe_only=observes, **settings)
        return ThresholdQuantizer(name, role_of(x), rule, self.spelling, self.is_test)


def role_of(x: Value) -> Role:
    return "activation" if x.origin == "activation" else "weight"


def checked_scales(owner: str, name: str, scales: Any, *, per_channel: bool = False) -> dict[str, Any]:
    """Return the user's thresholds by tensor name: each a float or, if ``per_channel``, a vector."""
    if not isinstance(scales, Mapping | None):
        raise QuantizationError(f"{owner}: {name} must map tensor names to thresholds, not {scales!r}")
    found = {}
    for key, scale in (scales or {}).items():
        try:
            values = torch.as_tensor(scale, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError):
            values = torch.tensor(torch.nan)
        if not (values.numel() and bool((values >= 0).all() and values.isfinite().all())):
            raise QuantizationError(f"{owner}: {name}[{key!r}] must be finite and not negative, not {scale!r}")
        if values.numel() > 1 and not per_channel:
            raise QuantizationError(f"{owner}: {key} has one threshold, but {name} gives it {values.numel()}")
        found[key] = values.flatten() if per_channel else values.item()
    return found


def check_names(graph: Graph, scales: dict[str, Any]) -> None:
    """Raise if ``scales`` names a tensor that the graph does not have."""
    known = {value.name for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    for name in scales.keys() - known:
        graph.value(name)


def quantizers_on(graph: Graph, value: Value) -> list[Quantizer]:
    """Return the quantizers and observers that see ``value``: those that ops put on it first, then its maker's."""
    names = input_quantizers(value)
    if value.producer is not None:
        site = value.producer.site
        names += filter(None, (site.output, site.observers.get(value.producer.outputs.index(value))))
    return [graph.engine.quantizers[name] for name in names]


def threshold_of(graph: Graph, value: Value) -> float | None:
    """Return the threshold that ``value`` has so far, if any."""
    for quantizer in quantizers_on(graph, value):
        if not isinstance(quantizer, ThresholdQuantizer):
            zero = quantizer.zero_point.float()  # With a scale per token there are several, of the last input.
            return float((torch.maximum(quantizer.qmax - zero, zero - quantizer.qmin) * quantizer.scale).max())
        if quantizer.has_threshold:
            return float(quantizer.threshold.max())
    return None
