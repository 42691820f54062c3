"""Walking through a model's layers in order, with what each gets in the float model and in the quantized one."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.rounding import Rows
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Simulation, Write, clamp
from qatkit.tuning.batches import FloatRun, run_batch
from qatkit.tuning.layers import Layer, Sample

_PRODUCTS = ("conv", "linear", "matmul", "addmm")
_STAGES = 8  # Each runs the batches as far as its layers, so a limit keeps the time linear in the depth.
_SAMPLE_BYTES = 1 << 30  # The most that one run of the batches gathers, unless one layer needs more.


class _FarEnough(BaseException):
    """Ends a forward. No ``except Exception`` in the model can swallow it."""


class _Survey(FloatRun):
    def __init__(self, engine: Engine, layers: dict[str, Layer]) -> None:
        super().__init__(engine)
        self.layers = layers

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        name = site.weight
        if site.kind in _PRODUCTS and self.engine.quantizers[name].enabled:
            weight, bias = call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
            if isinstance(weight, nn.Parameter):
                groups = call.option(6, "groups", 1) if site.kind == "conv" else 1
                plain = isinstance(bias, nn.Parameter) and bias.shape == (weight.shape[site.axis],)
                plain = plain and not {"alpha", "beta"} & call.kwargs.keys()
                self.layers.setdefault(name, Layer(name, site, weight, groups)).biases.append(bias if plain else None)
        return call.run()


class _Sampling(Simulation):
    """Fills ``samples``, and stops there. The weights in ``pending`` have not been rounded yet, and stay in float."""

    def __init__(self, engine: Engine, samples: dict[str, Sample], pending: set[str]) -> None:
        super().__init__(engine, training=False)
        self.samples, self.pending, self.trusts_producers = samples, pending, True
        self.missing = Counter({name: len(sample.layer.biases) for name, sample in samples.items()})

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        name = site.weight
        if name in self.samples and site.kind in _PRODUCTS:
            if site.axis == self.samples[name].layer.site.axis:
                self.samples[name].add(call)
            self.missing[name] -= 1
            if not +self.missing:
                raise _FarEnough
        return call.run() if name in self.pending else super().weighted(site, call, input_grid)


class _ExactSampling(_Sampling):
    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        return OnGrid(clamp(x, clip, write), None)


def find_layers(engine: Engine, batches: list[Inputs]) -> list[Layer]:
    """Return the products with a quantized parameter that the first batch reaches, in order."""
    layers: dict[str, Layer] = {}
    with engine.running(lambda e, _: _Survey(e, layers)):
        run_batch(engine.root, batches[0].copied(), 0)
    return list(layers.values())


def _sample(
    kind: type[_Sampling], engine: Engine, batches: list[Inputs], layers: list[Layer], pending: set[str]
) -> dict[str, Sample]:
    samples = {layer.name: Sample(layer) for layer in layers}
    with engine.running(lambda e, _: kind(e, samples, pending)):
        for index, inputs in enumerate(batches):
            with contextlib.suppress(_FarEnough):
                run_batch(engine.root, inputs.copied(), index)
    return samples


def _fitting(layers: list[Layer]) -> list[Layer]:
    """Return as many of the first layers as there is memory to sample at once."""
    total = 0
    for count, layer in enumerate(layers):
        total += 4 * layer.groups * layer.inputs * layer.most_rows
        if count and total > _SAMPLE_BYTES:
            return layers[:count]
    return layers


def with_rows(
    engine: Engine, original: Engine, layers: list[Layer], batches: list[Inputs]
) -> Iterator[tuple[Layer, Rows]]:
    """Yield each layer with its rows. What the caller changes in a layer shows in the rows of later stages."""
    exact: dict[str, Sample] = {}
    done = 0
    while done < len(layers):
        rest = layers[done:]
        exact = exact or _sample(_ExactSampling, original, batches, _fitting(rest), set(original.quantizers))
        stages_left = max(1, round(_STAGES * len(rest) / len(layers)))
        stage = rest[: min(len(exact), max(1, round(len(rest) / stages_left)))]
        quantized = _sample(_Sampling, engine, batches, stage, {layer.name for layer in rest})
        done += len(stage)
        for layer in stage:
            ours, theirs = quantized.pop(layer.name), exact.pop(layer.name)
            # Where quantization changes the routing, as among experts, the two runs' rows do not pair up.
            paired = ours.keys.equal(theirs.keys)
            if len(theirs.keys):
                yield layer, Rows(ours.rows if paired else theirs.rows, theirs.rows)
