"""An eager run that writes the script: every constant that the file needs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatkit import kernels
from qatkit.deploy import placed
from qatkit.deploy.script import Activation, Layer, Script, ScriptedRun
from qatkit.kernels import Grid
from qatkit.passes.freezing import FrozenLayer, freeze_layer, freeze_weight
from qatkit.plan import DISABLED, UNREACHED, Site
from qatkit.recording.calls import ROLES, WEIGHTED, Call, kind_of, tensors_in
from qatkit.recording.frames import ScopedForward
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Write

_CONSTANT, _WEIGHT, _ACTIVATION = range(3)


class Rehearsal(ScriptedRun):
    """Computes what the model computes in eval, and fills a script on the way."""

    def __init__(self, engine: Engine, script: Script) -> None:
        super().__init__(engine)
        self.script = script
        self.origins = WeakIdKeyDictionary()

    def origin(self, value: Any) -> int:
        """Return what the tensors in ``value`` depend on. Only a hand-placed quantizer has no site to say so."""
        found = (self.origins.get(t, _WEIGHT if isinstance(t, nn.Parameter) else _CONSTANT) for t in tensors_in(value))
        return max(found, default=_CONSTANT)

    def note(self, value: Any, origin: int) -> None:
        for tensor in tensors_in(value):
            self.origins[tensor] = origin

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        self.note((args, kwargs), _ACTIVATION)
        return super().run_outermost(forward, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = kind_of(func)
        is_layer = kind in WEIGHTED and kind != "matmul"
        origin = _ACTIVATION if is_layer else self.origin(args[:1] if kind in ("to", "type_as") else (args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        self.note(args[0] if kind == "setitem" else result, origin)
        return result

    def report_unknown(self, name: str) -> None:
        planned = bool(self.engine.plan.scopes)
        self.script.floats[name] = UNREACHED if planned else "it has no quantizer"

    def placed(self, x: Tensor, grid: Grid) -> Tensor:
        name = f"{self.place}:fake_quantize#{len(self.script.placed)}"
        fixed = self.origin(grid) != _ACTIVATION
        frozen = placed.as_frozen(name, x, grid) if fixed and self.origin(x) == _WEIGHT else None
        self.script.placed.append((name, frozen is not None))
        if frozen is not None:
            self.script.layers.append(Layer(Site(name, "layer"), FrozenLayer(frozen)))
        else:
            static = placed.as_static(grid) if fixed else None
            self._add(name, static or grid, None, static is not None)
        return kernels.fake_quantize(x, grid)

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        result = super().activation(name, x, clip, write)
        self.note(result.values, _ACTIVATION)
        if result.grid is not None:
            self._add(name, result.grid, clip, not self.engine.quantizers[name]._follows)
        return result

    def _add(self, name: str, grid: Grid, clip: Clip, static: bool) -> None:
        use = Activation(name, grid.map(lambda tensor: tensor.detach().clone()), clip)
        if not static:
            use = use._replace(form="computed" if placed.has_quantize_linear(grid) else "float")
            if name in self.engine.quantizers and self.engine.quantizers[name].format.granularity == "token":
                use = use._replace(form="token")
            elif name in self.engine.quantizers and grid.rounding == "e4m3":
                use = use._replace(form="tensor")
        self.script.activations.append(use)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind in ROLES and self.engine.quantizers[site.weight].enabled:
            weight, bias = call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
            own_bias = site.integer_bias or site.fold is not None
            if own_bias and bias is None and site.kind.startswith("conv"):
                bias = torch.zeros(weight.shape[site.axis])  # The exporter would build a float one at run time.
            scale = None if input_grid is None else input_grid.scale.detach()
            frozen = freeze_layer(self.engine, site, weight, bias if own_bias else None, scale)
            self.script.layers.append(Layer(site, frozen, own_bias))
        elif site.kind in ROLES:
            self.script.floats[site.name] = DISABLED
        return super().weighted(site, call, input_grid)

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        quantizer = self.engine.quantizers[name]
        if quantizer.enabled:
            self.script.layers.append(Layer(site, FrozenLayer(freeze_weight(quantizer, weight))))
        return super().recurrent_weight(site, name, weight)
