"""Choosing among the formulas, by quantizing a sample of each layer's input with the factors of each."""

import math

import torch
from torch import Tensor

from qatkit.formats.format import rule_of
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.search import SEARCHES
from qatkit.recording.calls import ROLES, Call, output_axis
from qatkit.recording.inputs import Inputs
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.runner import FLOAT
from qatkit.snapshots import evaluating
from qatkit.support.collectives import max_over_ranks
from qatkit.tuning.calibration import DEFAULT_METHOD
from qatkit.tuning.smoothing.factors import exact_in_half, multiplied
from qatkit.tuning.smoothing.formulas import CANDIDATES
from qatkit.tuning.smoothing.pairs import Pair, Sink
from qatkit.tuning.smoothing.statistics import InputStatistics, channel_sizes, input_statistics
from qatkit.tuning.walker import LayerCall, Walker

SAMPLED_BATCHES = 8  # Ranges come from all batches, and errors from some rows or crops of these.
_ROWS = 512
_CROPS = 16
_CROP_SIDE = 16
_LEAST_GAIN = 0.97  # A squared error must fall below this share, or the gain may be the sample's luck.


class SampledLayer:
    """A weighted op with a sample of its input, on which to try factors. ``sample_layers`` makes these."""

    statistics: InputStatistics

    def __init__(self, engine: Engine, layer: LayerCall, batches: int) -> None:
        site, self.call = layer.site, Call(layer.call.func, layer.call.kind, layer.call.args, layer.call.kwargs)
        self.call.set(ROLES[site.kind].input, None)  # It would keep a whole batch alive.
        self.engine, self.site, self.batches = engine, site, min(batches, SAMPLED_BATCHES)
        self.weight, self.axis, self.samples = layer.call.weights()[0], output_axis(site.kind), list[Tensor]()
        self.weight_quantizer = engine.quantizers.get(next(iter(site.weights), None) or "")
        self.input_quantizer = engine.quantizers.get(next(iter(site.inputs.values()), ""))

    def sample(self, x: Tensor) -> None:
        """Keep a few rows or crops of an input whose channels come last."""
        if not x.numel() or len(self.samples) >= self.batches:
            return
        if self.site.kind == "conv":
            x, count = self._cropped(x.reshape(-1, *x.shape[1 - self.weight.dim() :]).movedim(-1, 1)), _CROPS
        else:
            x, count = x.reshape(-1, x.shape[-1]), _ROWS
        # At random, since a stride could hit the same position of every sequence.
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(len(self.samples)), device="cpu")
        self.samples.append(x[order[: count // self.batches].to(x.device)])

    def _cropped(self, x: Tensor) -> Tensor:
        dilation = int(torch.tensor(self.call.option(5, "dilation", 1)).max())
        for axis in range(2, x.dim()):
            side = min(x.shape[axis], _CROP_SIDE + dilation * self.weight.shape[axis])
            x = x.narrow(axis, (x.shape[axis] - side) // 2, side)
        return x

    def deployed(self) -> Tensor:
        """Return the weight with its batch norm folded in."""
        if self.site.fold is None:
            return self.weight.float()
        gain = folding.affine_of(self.engine.root, self.site.fold).gain
        return self.weight.float() * folding.per_channel(gain, self.weight, self.axis)

    def divide_input(self, factors: Tensor) -> None:
        """Follow a change of the model that divides each input by its factor."""
        factors = factors.to(self.weight.device)
        self.statistics.divide(factors)
        self.samples = self._divided_samples(factors)

    def errors(self, candidates: list[Tensor], sink: Sink | None = None) -> Tensor:
        """Return the quantized layer's relative squared error with each candidate, as this ``sink`` or the producer."""
        weight, errors = self.deployed(), []
        expected = [self._run(x, weight) for x in self.samples]
        for factors in (candidate.to(weight.device) for candidate in candidates):
            if sink is None:
                shaped = folding.per_channel(factors, weight, self.axis)
                samples, tried = self.samples, _quantized(self.weight_quantizer, weight / shaped) * shaped
            else:
                samples = self._quantized_samples(sink.per_input(factors))
                tried = _quantized(self.weight_quantizer, multiplied(weight, sink.axis, sink.per_input(factors)))
            errors.append(sum((self._run(x, tried) - y).square().sum() for x, y in zip(samples, expected, strict=True)))
        power = sum(float(y.square().sum()) for y in expected)
        return torch.tensor([float(error) / (power or 1) for error in errors], device="cpu")

    def _divided_samples(self, factors: Tensor) -> list[Tensor]:
        return [x / folding.per_channel(factors, x, 1) for x in self.samples]

    def _quantized_samples(self, factors: Tensor) -> list[Tensor]:
        samples = self._divided_samples(factors)
        if self.input_quantizer is None or not samples:
            return samples
        quantizer = _afresh(self.input_quantizer, factors.device)
        if quantizer.calibrates:
            below, above = (self.statistics.peaks[:2] / factors).amax(1)
            # The sample may have missed the extremes, which calibration will see.
            values = torch.cat([torch.stack([-below, above]), *(x.flatten() for x in samples)])
            search = SEARCHES.get(rule_of(quantizer.format).search or DEFAULT_METHOD)
            quantizer.set_range(*search(Histogram().add(values), quantizer.covering) if search else (-below, above))
        return [quantizer(x) for x in samples]

    def _run(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.site.kind != "conv":
            return x @ (weight if self.axis else weight.T)
        return self.call.run_on(x, weight)


def _afresh(quantizer: Quantizer, device: torch.device) -> Quantizer:
    fresh = quantizer.from_spec(quantizer.name, quantizer.spec()).to(device).eval()
    fresh.enabled = quantizer.enabled
    return fresh


def _quantized(quantizer: Quantizer | None, weight: Tensor) -> Tensor:
    return weight if quantizer is None else _afresh(quantizer, weight.device)(weight)


def sample_layers(engine: Engine, pairs: list[Pair], batches: list[Inputs]) -> dict[Tensor, SampledLayer]:
    """Return the layers that read or make the pairs' channels, by their weights."""
    layers: dict[Tensor, SampledLayer] = {}
    weights = {sink.tensor for pair in pairs for sink in pair.sinks}
    weights |= {pair.producer for pair in pairs if pair.producer is not None}

    def sample(weight: Tensor, layer: LayerCall, x: Tensor) -> None:
        layers.setdefault(weight, SampledLayer(engine, layer, len(batches))).sample(x)

    with evaluating(engine.root):
        for weight, statistics in input_statistics(Walker(engine, batches[0]), FLOAT, batches, weights, sample).items():
            layers[weight].statistics = statistics
    return layers


def best_factors(pair: Pair, readers: list[SampledLayer], producer: SampledLayer | None) -> Tensor | None:
    """Return the candidate with the least error, or None if none is clearly better than leaving the pair alone.

    ``readers`` are the layers of the pair's sinks, in their order.
    """
    if not any(reader.site.quantizers() for reader in readers):
        return None
    for reader in readers:
        reader.statistics.share_among_ranks()
    sizes = channel_sizes(pair, [reader.statistics for reader in readers], [reader.deployed() for reader in readers])
    # Scales per output channel or block take up the factors. One scale for a whole weight does not.
    if producer and producer.weight_quantizer and producer.weight_quantizer.format.granularity == "tensor":
        rows = producer.deployed().abs().movedim(producer.axis, 0).flatten(1)
        sizes = sizes._replace(producer_peak=rows.amax(1).to(sizes.input_peak.device))
    candidates = [
        torch.ones_like(sizes.input_peak),
        *(f for formula in CANDIDATES if (f := formula(sizes)) is not None),
    ]
    candidates = [exact_in_half(factors, pair.tensors) for factors in candidates]
    errors = torch.stack([r.errors(candidates, sink) for r, sink in zip(readers, pair.sinks, strict=True)]).sum(0)
    if producer and sizes.producer_peak is not None:
        errors += producer.errors(candidates)
    errors = max_over_ranks(errors.nan_to_num(math.inf, math.inf).to(candidates[0].device))
    best = int(errors.argmin())
    return candidates[best] if errors[best] < _LEAST_GAIN * errors[0] else None
