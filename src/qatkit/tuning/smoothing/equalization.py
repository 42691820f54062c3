"""Range equalization: rescale channels between layers, so that the float model stays and quantizing it gets easier."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qatkit.formats.format import rule_of
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.search import SEARCHES
from qatkit.recording.calls import ROLES, Call, output_axis
from qatkit.recording.inputs import Inputs
from qatkit.recording.record import record
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.snapshots import Snapshot, device_of, evaluating, named_tensors
from qatkit.support.collectives import max_over_ranks
from qatkit.support.progress import track
from qatkit.tuning.batches import run_batches
from qatkit.tuning.calibration import DEFAULT_METHOD
from qatkit.tuning.sensitivity import Probe
from qatkit.tuning.smoothing.pairs import Pair, channel_axis, find_pairs

_SAMPLED_BATCHES = 8  # Ranges come from all batches, and errors from some rows or crops of these.
_ROWS = 512
_CROPS = 16
_CROP_SIDE = 16
_LEAST_GAIN = 0.97  # A squared error must fall below this share, or the gain may be the sample's luck.
_LIMIT = 256.0
_QUIET = 16.0  # A channel counts as at most this far below the median: on other data it may be louder.

Change = tuple[Pair, Tensor]


class _SampledOp:
    """A weighted op with the statistics and a sample of its input, on which to try factors.

    Attributes:
        statistics: for each input channel, the greatest of −x, the greatest of x, and the RMS of its loudest batch.
    """

    def __init__(self, engine: Engine, site: Site, call: Call, batches: int) -> None:
        self.engine, self.site, self.batches = engine, site, min(batches, _SAMPLED_BATCHES)
        self.weight: Tensor = call.weights()[0]
        self.axis, self.channel_axis = output_axis(site.kind), channel_axis(site.kind, self.weight.dim())
        self.call = Call(call.func, call.kind, call.args, call.kwargs)
        self.call.set(ROLES[site.kind].input, None)  # It would keep a whole batch alive.
        self.weight_quantizer = engine.quantizers.get(next(iter(site.weights), None) or "")
        self.input_quantizer = engine.quantizers.get(next(iter(site.inputs.values()), ""))
        width = call.get(ROLES[site.kind].input).shape[self.channel_axis]
        self.statistics = torch.zeros(3, width, dtype=torch.float32, device=self.weight.device)
        self.samples: list[Tensor] = []

    def observe(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.float().nan_to_num(0, 0, 0)
        rows = x.movedim(self.channel_axis, -1).reshape(-1, self.statistics.shape[1])
        seen = torch.stack([-rows.amin(0), rows.amax(0), rows.square().mean(0).sqrt()])
        self.statistics = torch.maximum(self.statistics, seen)
        if len(self.samples) >= self.batches:
            return
        count = _ROWS if self.site.kind != "conv" else _CROPS
        x = rows if self.site.kind != "conv" else self._cropped(x.reshape(-1, *x.shape[self.channel_axis :]))
        # At random, since a stride could hit the same position of every sequence.
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(len(self.samples)), device="cpu")
        self.samples.append(x[order[: count // self.batches].to(x.device)])

    def _cropped(self, x: Tensor) -> Tensor:
        dilation = int(torch.tensor(self.call.option(5, "dilation", 1)).max())
        for axis in range(2, x.dim()):
            side = min(x.shape[axis], _CROP_SIDE + dilation * self.weight.shape[axis])
            x = x.narrow(axis, (x.shape[axis] - side) // 2, side)
        return x

    def per_input(self, factors: Tensor) -> Tensor:
        """Return a factor for each input, of which a flattened channel spans several."""
        return factors.to(self.weight.device).repeat_interleave(self.statistics.shape[1] // len(factors))

    def over_weight(self, factors: Tensor) -> Tensor:
        """Return the factors of the input channels in a shape that broadcasts to the weight."""
        factors = self.per_input(factors)
        if self.axis == 1:
            return factors[:, None]
        by_group = factors.view(-1, self.weight.shape[1])
        if len(by_group) > 1:
            by_group = by_group.repeat_interleave(len(self.weight) // len(by_group), 0)
        return by_group.view(*by_group.shape, *[1] * (self.weight.dim() - 2))

    def deployed(self) -> Tensor:
        """Return the weight with its batch norm folded in."""
        if self.site.fold is None:
            return self.weight.float()
        gain = folding.affine_of(self.engine.root, self.site.fold).gain
        return self.weight.float() * folding.per_channel(gain, self.weight, self.axis)

    def input_peaks(self, channels: int) -> Tensor:
        """Return the largest weight that each input channel meets."""
        weight = self.deployed().abs().movedim(self.axis, 0)
        groups = self.statistics.shape[1] // weight.shape[1]
        return (
            weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).amax((1, 3)).view(channels, -1).amax(1)
        )

    def divide_input(self, factors: Tensor) -> None:
        factors = self.per_input(factors)
        self.statistics = self.statistics / factors
        self.samples = [x / folding.per_channel(factors, x, 1) for x in self.samples]

    def errors(self, candidates: list[Tensor], *, as_producer: bool = False) -> Tensor:
        """Return the relative squared error of the quantized layer for each candidate's factors."""
        weight, errors = self.deployed(), []
        expected = [self._run(x, weight) for x in self.samples]
        for factors in candidates:
            if as_producer:
                shaped = folding.per_channel(factors.to(weight.device), weight, self.axis)
                samples, tried = self.samples, _quantized(self.weight_quantizer, weight / shaped) * shaped
            else:
                samples = self._quantized_samples(self.per_input(factors))
                tried = _quantized(self.weight_quantizer, weight * self.over_weight(factors))
            errors.append(sum((self._run(x, tried) - y).square().sum() for x, y in zip(samples, expected, strict=True)))
        power = sum(float(y.square().sum()) for y in expected)
        return torch.tensor([float(error) / (power or 1) for error in errors], device="cpu")

    def _quantized_samples(self, factors: Tensor) -> list[Tensor]:
        samples = [x / folding.per_channel(factors, x, 1) for x in self.samples]
        if self.input_quantizer is None or not samples:
            return samples
        quantizer = _afresh(self.input_quantizer, factors.device)
        if quantizer.calibrates:
            below, above = (self.statistics[:2] / factors).amax(1)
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


def equalize(engine: Engine, batches: list[Inputs], *, frozen_stay: bool = False) -> None:
    """Rescale channels wherever that leaves the float model as it is and lowers the error of the quantized layers.

    Call it in eval mode, in full precision and without gradients. Calibrate afterwards: the ranges no longer fit.
    """
    with engine.running(None):
        pairs = find_pairs(engine.root, record(engine.root, batches[0], whole=False).nodes)
    pairs = [p for p in pairs if not frozen_stay or all(tensor.requires_grad for tensor, _ in (*p.sources, *p.sinks))]
    layers: dict[int, _SampledOp] = {}
    wanted = {id(sink.tensor) for pair in pairs for sink in pair.sinks}
    wanted |= {id(pair.producer) for pair in pairs if pair.producer is not None}

    def observe(site: Site, call: Call, input_grid: Grid | None) -> None:
        key = next(map(id, call.weights()), 0)  # Layers are known by the id of their weight.
        if key in wanted and all(engine.quantizers[name].transform is None for name in site.quantizers()):
            if key not in layers:
                layers[key] = _SampledOp(engine, site, call, len(batches))
            layers[key].observe(call.get(ROLES[site.kind].input))

    with evaluating(engine.root):
        run_batches(engine, Observe(on_site=observe), batches)
    probe = Probe(engine, batches[:_SAMPLED_BATCHES])
    # Without outputs to compare, a false pair would go unnoticed.
    pairs = [pair for pair in pairs if probe.has_signal and all(id(sink.tensor) in layers for sink in pair.sinks)]
    edits = _Edits(engine.root, pairs, layers)
    for pair in track(_on_all_ranks(engine, pairs), "Equalizing"):
        factors = _best_factors(pair, layers)
        if factors is not None:
            edits.apply(pair, factors)
            for sink in pair.sinks:
                layers[id(sink.tensor)].divide_input(factors)
    edits.keep_harmless(engine, probe)


def _on_all_ranks(engine: Engine, pairs: list[Pair]) -> list[Pair]:
    """Drop the pairs that another rank, whose batches have other shapes, did not find."""
    stored, found = [*engine.root.parameters(), *engine.root.buffers()], {id(p.sources[0].tensor) for p in pairs}
    missing = torch.tensor([float(id(tensor) not in found) for tensor in stored], device=device_of(engine.root))
    shared = {id(tensor) for tensor, lacks in zip(stored, max_over_ranks(missing).tolist(), strict=True) if not lacks}
    return [pair for pair in pairs if id(pair.sources[0].tensor) in shared]


def _best_factors(pair: Pair, layers: dict[int, _SampledOp]) -> Tensor | None:
    sinks = [layers[id(sink.tensor)] for sink in pair.sinks]
    if not any(sink.site.quantizers() for sink in sinks):
        return None
    for sink in sinks:
        sink.statistics = max_over_ranks(sink.statistics)
    # Scales per output channel or block take up the factors. One scale for a whole weight does not.
    producer = layers.get(id(pair.producer))
    if producer and (producer.weight_quantizer is None or producer.weight_quantizer.format.granularity != "tensor"):
        producer = None
    candidates = [torch.ones(pair.channels, dtype=torch.float32, device=sinks[0].weight.device)]
    for logarithms in _candidates(pair.channels, sinks, producer):
        logarithms = logarithms.clamp(-math.log2(_LIMIT), math.log2(_LIMIT))
        # Half precision would round the scaled weights, except by a power of two.
        candidates.append(torch.exp2(logarithms.round() if sinks[0].weight.element_size() < 4 else logarithms))
    errors = torch.stack([sink.errors(candidates) for sink in sinks]).sum(0)
    if producer is not None:
        errors += producer.errors(candidates, as_producer=True)
    errors = max_over_ranks(errors.nan_to_num(math.inf, math.inf).to(candidates[0].device))
    best = int(errors.argmin())
    return candidates[best] if errors[best] < _LEAST_GAIN * errors[0] else None


def _candidates(channels: int, sinks: list[_SampledOp], producer: _SampledOp | None) -> Iterator[Tensor]:
    """Yield the binary logarithms of the factors to try."""
    device = sinks[0].weight.device
    statistics = torch.stack([sink.statistics.view(3, channels, -1).amax(2).to(device) for sink in sinks]).amax(0)
    peak, rms = _centered(statistics[:2].amax(0), _QUIET), _centered(statistics[2], _QUIET)
    weight = _centered(torch.stack([sink.input_peaks(channels).to(device) for sink in sinks]).amax(0), _LIMIT)
    for strength in (0.25, 0.5, 0.75, 1.0):  # SmoothQuant: move the outliers of the input into the weights.
        yield strength * peak - (1 - strength) * weight
    for strength in (0.25, 0.5):  # AWQ: give finer steps to the weights that meet loud inputs.
        yield strength * rms
    yield 0.25 * rms - 0.5 * weight
    if producer is not None:  # Cross-layer equalization: give a channel the same range in both weights.
        rows = producer.deployed().abs().movedim(producer.axis, 0).flatten(1).amax(1).to(device)
        yield (_centered(rows, _LIMIT) - weight) / 2


def _centered(sizes: Tensor, reach: float) -> Tensor:
    """Return log2(sizes / their median), no lower than 1 / ``reach`` gives, and 0 for dead channels."""
    alive = (sizes > 0) & sizes.isfinite()
    if not alive.any():
        return torch.zeros_like(sizes)
    return torch.where(alive, (sizes / sizes[alive].median()).clamp_min(1 / reach).log2(), 0)


class _Edits:
    """The changes made to a model's tensors, with what it takes to undo them bit for bit."""

    def __init__(self, model: nn.Module, pairs: list[Pair], layers: dict[int, _SampledOp]) -> None:
        self.layers, self.changes = layers, list[Change]()
        self.tensors = {tensor for pair in pairs for tensor, _ in (*pair.sources, *pair.sinks)}
        touched = {name: t.to("cpu", copy=True) for name, t in named_tensors(model).items() if t in self.tensors}
        self.before = Snapshot(model, touched)

    def apply(self, pair: Pair, factors: Tensor) -> None:
        for tensor, axis in pair.sources:
            tensor.div_(folding.per_channel(factors.to(tensor.device), tensor, axis % tensor.dim()))
        for tensor, _ in pair.sinks:
            tensor.mul_(self.layers[id(tensor)].over_weight(factors))
        self.changes.append((pair, factors))

    def keep_only(self, changes: list[Change]) -> None:
        self.before.restore()
        self.changes = []
        for change in changes:
            self.apply(*change)

    def keep_harmless(self, engine: Engine, probe: Probe) -> None:
        """Undo the changes that moved the float outputs by more than rounding does, found by halving."""
        if not self.changes:
            return
        tolerance = max(1e-4, *(torch.finfo(tensor.dtype).eps for tensor in self.tensors))
        if probe.error(engine) <= tolerance:
            return
        kept: list[Change] = []
        pending = [self.changes]
        while pending:
            some = pending.pop()
            self.keep_only(kept + some)
            if probe.error(engine) <= tolerance:
                kept += some
            elif len(some) > 1:
                pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        self.keep_only(kept)
