"""Walking through a model's layers in order, with what each gets in the float model and in the quantized one."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from torch import nn

from qatkit.kernels import Grid
from qatkit.models.adapters import lora_layers
from qatkit.models.reference import own_tensors, plain_name
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.frames import named_arguments, positional_names
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.padding import real_positions
from qatkit.run.runner import FLOAT, Handler
from qatkit.run.simulation import Simulate
from qatkit.tuning.batches import run_batch, run_batches
from qatkit.tuning.layers import InputRows, InputSample, Layer
from qatkit.tuning.pruning import masked_layers

_PRODUCTS = ("conv", "linear", "matmul", "addmm")
_STAGES = 8  # Each runs the batches as far as its layers, so a limit keeps the time linear in the depth.
_SAMPLE_BYTES = 1 << 30  # The most that one run of the batches gathers, unless one layer needs more.


class _FarEnough(BaseException):
    """Ends a forward. No ``except Exception`` in the model can swallow it."""


def find_layers(engine: Engine, batches: list[Inputs]) -> list[Layer]:
    """Return the products with a quantized parameter that the first batch reaches, in order."""
    layers: dict[str, Layer] = {}
    adapted, masked = lora_layers(engine.root), masked_layers(engine.root)
    bases = {name: tensor for name, tensor in own_tensors(engine).items() if tensor in adapted}

    def note(site: Site, call: Call, input_grid: Grid | None) -> None:
        quantizer = engine.quantizers[site.weight] if site.kind in _PRODUCTS and any(site.weights) else None
        if quantizer is None or not quantizer.rounds or quantizer.transform is not None:
            return
        name, weight, bias = site.weight, call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
        stored = weight if isinstance(weight, nn.Parameter) else bases.get(plain_name(name))
        stored = next((layer.weight_orig for layer in masked if layer.weight is weight), stored)
        if stored is not None:
            groups = call.option(6, "groups", 1) if site.kind == "conv" else 1
            plain = isinstance(bias, nn.Parameter) and bias.shape == (weight.shape[site.axis],)
            plain = plain and not {"alpha", "beta"} & call.kwargs.keys()
            layers.setdefault(name, Layer(name, site, weight, stored, groups)).biases.append(bias if plain else None)
            layers[name].takes_tokens = site.kind != "conv" and call.get(ROLES[site.kind].input).dim() > 2

    run_batches(engine, Observe(on_site=note), batches[:1])
    return list(layers.values())


def _sample(engine: Engine, handler: Handler, batches: list[Inputs], layers: list[Layer]) -> dict[str, InputSample]:
    """Sample the inputs of ``layers``, running each batch no further than that takes."""
    samples, missing = {layer.name: InputSample(layer) for layer in layers}, Counter[str]()

    def add(site: Site, call: Call, input_grid: Grid | None) -> None:
        if site.kind in _PRODUCTS and any(site.weights) and (name := site.weight) in samples:
            if site.axis == samples[name].layer.site.axis:
                samples[name].add(call, masks)
            missing[name] -= 1
            if not +missing:
                raise _FarEnough

    with engine.running(Observe(handler, on_site=add)):
        for index, inputs in enumerate(batches):
            missing = Counter({layer.name: len(layer.biases) for layer in layers})
            masks = real_positions(named_arguments(positional_names(engine.root.forward), *inputs))
            with contextlib.suppress(_FarEnough):
                run_batch(engine.root, inputs, index)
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
) -> Iterator[tuple[Layer, InputRows]]:
    """Yield each layer with its rows. What the caller changes in a layer shows in the rows of later stages."""
    exact: dict[str, InputSample] = {}
    done = 0
    while done < len(layers):
        rest = layers[done:]
        exact = exact or _sample(original, FLOAT, batches, _fitting(rest))
        stages_left = max(1, round(_STAGES * len(rest) / len(layers)))
        stage = rest[: min(len(exact), max(1, round(len(rest) / stages_left)))]
        # The weights that have not been rounded yet stay in float.
        quantized = _sample(engine, Simulate(None, {layer.name for layer in rest}, requantizes=False), batches, stage)
        done += len(stage)
        for layer in stage:
            rows = _paired(quantized.pop(layer.name), exact.pop(layer.name))
            if rows.exact.shape[1]:
                yield layer, rows


def with_float_rows(original: Engine, layers: list[Layer], batches: list[Inputs]) -> Iterator[tuple[Layer, InputRows]]:
    """Yield each layer with the float model's rows on both sides, so that it makes up for no error but its own."""
    while layers:
        samples = _sample(original, FLOAT, batches, some := _fitting(layers))
        layers = layers[len(some) :]
        for layer in some:
            if (rows := samples.pop(layer.name).rows).shape[1]:
                yield layer, InputRows(rows, rows.clone())


def _paired(ours: InputSample, theirs: InputSample) -> InputRows:
    # Where quantization changes the routing, as among experts, the two runs' rows do not pair up.
    return InputRows(ours.rows if ours.keys.equal(theirs.keys) else theirs.rows, theirs.rows)
