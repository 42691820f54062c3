"""Thresholds by tensor, which Paddle calls scales: those that the user gives, and those that a graph has so far."""

from collections.abc import Mapping
from typing import Any

import torch

from qatkit.compat.paddle.layers.absmax import InitialState
from qatkit.compat.paddle.layers.threshold import ThresholdQuantizer
from qatkit.passes.flow import input_quantizers
from qatkit.passes.graph import Graph
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.dataflow import Value
from qatkit.support.errors import QuantizationError


def starting_at(threshold: float | None, default: float) -> InitialState:
    """A given threshold also seeds the sum of the moving average, which would otherwise forget it at once."""
    return InitialState(default) if threshold is None else InitialState(threshold, 1.0, threshold)


def checked_scales(owner: str, name: str, scales: Any) -> dict[str, Any]:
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
        found[key] = values.item() if values.numel() == 1 else values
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
            ends = torch.tensor([quantizer.qmin, quantizer.qmax]) - quantizer.zero_point.cpu()
            return float(ends.abs().max() * quantizer.scale.cpu())
        if quantizer.has_threshold:
            return float(quantizer.threshold.max())
    return None
