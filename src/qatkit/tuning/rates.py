"""Learning rates that follow from the grids, so that one schedule suits every model and width."""

import math
import statistics
from typing import Any

from torch import Tensor

from qatkit.graph.engine import Engine

WEIGHT_RATE = 0.15  # In steps of a weight's grid, over the root of how many such weights add up in an output.
GRID_RATE = 0.01
OTHER_RATE = 0.01
_WARM_UP = 0.05


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().float().square().mean().sqrt())


def parameter_groups(engine: Engine) -> list[dict[str, Any]]:
    """Return Adam's groups. Adam moves a value by about its rate, and what matters is that against the rounding."""
    stored = dict(engine.root.named_parameters())
    rates: dict[int, float] = {}
    coarseness = []
    for site in engine.plan.sites():
        for name in site.weights:
            weight = stored.get(name or "")
            if name and weight is not None and (size := _rms(weight)):
                format = engine.quantizers[name].format
                bits = format.bits if getattr(format, "type", "int") == "int" else 6
                coarseness.append(5 / 2**bits)  # A good grid spans about five times the weights' size.
                rates[id(weight)] = WEIGHT_RATE * coarseness[-1] * size / math.sqrt(weight.numel() / weight.shape[site.axis])
    coarseness += [5 / 2**quantizer.format.bits for quantizer in engine.activations() if quantizer.format.bits < 8]
    typical = statistics.median(coarseness or [5 / 256])
    for quantizer in engine.quantizers.values():
        rates |= {id(parameter): GRID_RATE * typical for parameter in quantizer.parameters()}

    def rate(parameter: Tensor) -> float:
        if id(parameter) in rates:
            return rates[id(parameter)]
        if parameter.dim() > 1:
            return WEIGHT_RATE * typical * max(_rms(parameter), 0.01) / math.sqrt(parameter[0].numel())
        return OTHER_RATE * typical * max(_rms(parameter), 0.1)

    return [{"params": [p], "lr": rate(p)} for p in stored.values() if p.requires_grad and p.numel()]


def schedule(step: int, steps: int) -> float:
    """Return the share of the full rates: a short warm-up, then a straight line to zero."""
    return min((step + 1) / (_WARM_UP * steps + 1), (steps - step) / (steps * (1 - _WARM_UP) + 1))
