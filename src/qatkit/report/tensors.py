"""The distribution, noise and clipping of each quantized tensor."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from qatkit.formats.format import Format
from qatkit.kernels import Grid, reference
from qatkit.plan import Site
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import Call
from qatkit.recording.inputs import Inputs
from qatkit.report.findings import TensorReport, decibels
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Write
from qatkit.tuning.batches import FloatRun, run_batch

_BINS = 64


class Tally:
    """What one quantizer has been shown."""

    def __init__(self) -> None:
        self.histogram = Histogram()
        self.signal = self.noise = self.clipped = self.count = 0.0
        self.unit, self.range = "value", (0.0, 0.0)

    def add(self, quantizer: Quantizer, x: Tensor) -> None:
        if quantizer._opaque or not quantizer.enabled or not x.numel():
            return
        x = torch.atleast_1d(x.detach().float())
        grid = quantizer._grid(x)
        values = quantizer._quantize(x, grid)
        grid = grid.map(lambda scales: quantizer._groups.spread(scales, x.shape))
        low, high = reference.code_limits(grid)
        steps, finite = x / grid.scale, x.isfinite()
        self.signal += float(torch.where(finite, x, 0).square().sum())
        self.noise += float(torch.where(finite, values - x, 0).square().sum())
        self.clipped += float(((steps < low - 0.5) | (steps > high + 0.5)).sum())
        self.count += x.numel()
        if quantizer.format.granularity == "tensor" and not (quantizer._follows and quantizer._role == "activation"):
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
            snr=decibels(math.sqrt(self.noise / self.signal) if self.signal else 0),
            clipped=self.clipped / self.count,
            unit=self.unit,
            range=self.range,
            edges=tuple(edges.tolist()),
            counts=tuple(counts.long().tolist()),
        )


def _in_words(format: Format) -> str:
    kind = "FP8" if format.type != "int" else f"{'int' if format.symmetric else 'uint'}{format.bits}"
    return f"{kind} per {format.granularity}" + (f" of {format.block_size}" if format.block_size else "")


class _Watching(FloatRun):
    def __init__(self, engine: Engine, tallies: dict[str, Tally]) -> None:
        super().__init__(engine)
        self.tallies = tallies

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        result = super().activation(name, x, clip, write)
        if self.is_new(name, result.values):
            self.tallies[name].add(self.engine.quantizers[name], result.values)
        return result

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        for name, weight in zip(site.weights, call.weights(), strict=True):
            if name and name not in self.tallies:
                quantizer = self.engine.quantizers[name]
                self.tallies[name].add(quantizer, folding.as_quantized(self.root, site, quantizer, weight))
        return call.run()


def tally_tensors(engine: Engine, batches: list[Inputs]) -> dict[str, Tally]:
    """Return a tally for each quantizer that the batches reach. Those of Paddle's passes have no grid to show."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    with engine.running(lambda e, _: _Watching(e, tallies)):
        for index, inputs in enumerate(batches):
            run_batch(engine.root, inputs.copied(), index)
    return {name: tally for name, tally in tallies.items() if tally.count}
