"""An eager run that writes down every constant the file needs.

torch.export traces with tensors that have no values. So the example is run first, and the trace then meets the same
activations and layers in the same order and takes their numbers from here. Verification follows that order too.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.freezing import FrozenLayer, freeze_layer, freeze_weight
from qatkit.graph.calls import ROLES, Call
from qatkit.graph.engine import Engine
from qatkit.graph.plan import Site
from qatkit.graph.simulation import Clip, OnGrid, Simulation, Write
from qatkit.kernels import Grid


class Activation(NamedTuple):
    """One use of an activation quantizer, with the ReLU that it absorbed."""

    name: str
    grid: Grid
    clip: Clip


class Layer(NamedTuple):
    """One use of a quantized weight.

    Attributes:
        own_bias: whether the op's bias is in ``frozen``; otherwise the op computes it as the float model does.
    """

    site: Site
    frozen: FrozenLayer
    own_bias: bool = False


@dataclass
class Script:
    """What one run of the example met, in order."""

    activations: list[Activation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    floats: dict[str, str] = field(default_factory=dict)


class Rehearsal(Simulation):
    """Computes what the model computes in eval, and fills a script on the way."""

    def __init__(self, engine: Engine, script: Script) -> None:
        super().__init__(engine, training=False)
        self.script = script

    def report_unknown(self, name: str) -> None:
        self.script.floats[name] = "the example given to prepare never reached it"

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        result = super().activation(name, x, clip, write)
        if result.grid is not None:
            self.script.activations.append(Activation(name, result.grid.map(lambda t: t.detach().clone()), clip))
        return result

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind in ROLES and self.engine.quantizers[site.weights[0] or ""].enabled:
            weight, bias = call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
            own_bias = site.integer_bias or site.fold is not None
            if own_bias and bias is None and site.kind.startswith("conv"):
                bias = torch.zeros(weight.shape[site.axis])  # The exporter would build a float one at run time.
            scale = None if input_grid is None else input_grid.scale.detach()
            frozen = freeze_layer(self.engine, site, weight, bias if own_bias else None, scale)
            self.script.layers.append(Layer(site, frozen, own_bias))
        elif site.kind in ROLES:
            self.script.floats[site.name] = "its weight quantizer is disabled"
        return super().weighted(site, call, input_grid)

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        quantizer = self.engine.quantizers[name]
        if quantizer.enabled:
            self.script.layers.append(Layer(site, FrozenLayer(freeze_weight(quantizer, weight))))
        return super().recurrent_weight(site, name, weight)
