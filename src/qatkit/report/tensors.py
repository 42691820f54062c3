"""The distribution, noise and clipping of each quantized tensor."""

import math
import operator
from collections import defaultdict

import torch
from torch import Tensor

from qatkit.formats.format import Format, type_of
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import Grid, reference
from qatkit.plan import Site
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import Call
from qatkit.recording.inputs import Inputs
from qatkit.report.findings import TensorReport, error_in_decibels
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.runner import FLOAT, OnGrid
from qatkit.tuning.batches import run_batches

_BINS = 64
_VALUES_AT_ONCE = 2**20  # A language model's embedding would otherwise be in memory many times over.


class Tally:
    """What one quantizer has been shown."""

    def __init__(self) -> None:
        self.histogram = Histogram()
        self.signal = self.noise = self.clipped = self.count = 0.0
        self.unit, self.range = "value", (0.0, 0.0)

    def add(self, quantizer: Quantizer, x: Tensor) -> None:
        if not quantizer.rounds or not x.numel():
            return
        x = torch.atleast_1d(x.detach().float())
        grid = quantizer.grid(x)
        if not isinstance(quantizer, BlockQuantizer) or not quantizer.groups.in_rows:
            self._add(quantizer, x, grid)
            return
        count = max(1, _VALUES_AT_ONCE // x.shape[1])
        for start in range(0, len(x), count):
            rows = slice(start, start + count)
            self._add(quantizer, x[rows], grid.map(operator.itemgetter(rows)))

    def _add(self, quantizer: Quantizer, x: Tensor, grid: Grid) -> None:
        values = quantizer.quantize(x, grid)
        step = grid.output_step  # A block's may be negative.
        grid = grid._replace(scale=step.abs().clamp_min(SMALLEST_SCALE).copysign(step), step=None)
        grid = grid.map(lambda scales: quantizer.groups.expand(scales, x.shape))
        low, high = reference.code_limits(grid)
        steps, finite = (x if grid.shift is None else x - grid.shift) / grid.scale, x.isfinite()
        self.signal += float(torch.where(finite, x, 0).square().sum())
        self.noise += float(torch.where(finite, values - x, 0).square().sum())
        self.clipped += float(((steps < low - 0.5) | (steps > high + 0.5)).sum())
        self.count += x.numel()
        if quantizer.format.granularity == "tensor" and not (quantizer.dynamic and quantizer.role == "activation"):
            self.range = float(low * grid.scale), float(high * grid.scale)
            self.histogram.add(x)
        else:
            self.unit, self.range = "step", (float(grid.qmin), float(grid.qmax))
            self.histogram.add(steps if grid.zero_point is None else steps + grid.zero_point)

    def report(self, quantizer: Quantizer, role: str) -> TensorReport:
        seen = self.histogram
        low, high = min(seen.low, self.range[0]), max(seen.high, self.range[1])
        counts, edges = torch.histogram(
            seen.centers().double().clamp(low, high), _BINS, range=(low, high), weight=seen.counts
        )
        return TensorReport(
            name=quantizer.name,
            role=role,
            bits=quantizer.format.bits,
            format=_in_words(quantizer.format),
            snr=error_in_decibels(math.sqrt(self.noise / self.signal) if self.signal else 0),
            clipped=self.clipped / self.count,
            unit=self.unit,
            range=self.range,
            edges=tuple(edges.tolist()),
            counts=tuple(counts.long().tolist()),
        )


def _in_words(format: Format) -> str:
    kind = type_of(format).label(format.bits, bool(format.symmetric))
    return f"{kind} per {format.granularity}" + (f" of {format.block_size}" if format.block_size else "")


def tally_tensors(engine: Engine, batches: list[Inputs]) -> dict[str, Tally]:
    """Return a tally for each quantizer that the batches reach."""
    tallies: dict[str, Tally] = defaultdict(Tally)

    def activation(quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        tallies[quantizer.name].add(quantizer, result.values)

    def weights(site: Site, call: Call, input_grid: Grid | None) -> None:
        for name, weight in zip(site.weights, call.weights(), strict=False):
            if name and name not in tallies:
                quantizer = engine.quantizers[name]
                weight = weight if quantizer.transform is None else quantizer.transform(weight, False)
                tallies[name].add(quantizer, folding.as_quantized(engine.root, site, quantizer, weight))

    run_batches(engine, Observe(FLOAT, activation, weights), batches)
    return {name: tally for name, tally in tallies.items() if tally.count}
