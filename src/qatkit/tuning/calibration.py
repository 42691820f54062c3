"""``calibrate``: ranges from data."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.checks import check_choice
from qatkit.collectives import average_over_ranks, max_over_ranks
from qatkit.errors import QuantizationError
from qatkit.formats.format import rule_of
from qatkit.formats.types import with_zero
from qatkit.progress import track
from qatkit.quantizers.advance import reduce_statistics
from qatkit.quantizers.anchors import anchor_for
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Clip, Quantizer, empty_statistics
from qatkit.quantizers.search import SEARCHES
from qatkit.recording.inputs import Inputs, check_batches
from qatkit.run.engine import Engine, engine_of
from qatkit.run.observing import Observe
from qatkit.run.runner import OnGrid
from qatkit.sharding import own_part
from qatkit.snapshots import device_of, evaluating
from qatkit.targets import target_named
from qatkit.tuning.batches import inputs_of, run_batches

METHODS = ("minmax", *SEARCHES)
DEFAULT_METHOD = "mse"


def calibrate(model: nn.Module, batches: Iterable[Any], *, method: str = DEFAULT_METHOD) -> None:
    """Set the ranges of a prepared model afresh, from the float model's activations on ``batches``.

    Weights, batch-norm statistics and the train/eval mode are left as they were. If anything fails, so are the ranges.
    Training keeps these ranges for as long as its activations are like those seen here.

    Args:
        batches: any iterable. From each batch this takes as many leading items, or the same keys, as the example had.
        method: ``"mse"`` searches for the range with the least squared error, and ``"ifmr"`` does so near the
            extremes. ``"minmax"`` covers every finite value, ``"percentile"`` all but one in ten thousand at each end,
            and ``"kl"`` clips where the histogram changes least.
    """
    engine = engine_of(model)
    check_choice("calibrate", "method", method, METHODS)
    if target_named(engine.plan.target).fitter and not engine.activations():
        return
    set_ranges(engine, inputs_of(engine, track(check_batches(batches), "Calibrating")), method)


def is_calibrated(engine: Engine) -> bool:
    """Whether data has set the ranges. A branch that it never took may still have none."""
    return not engine.activations() or any(quantizer.has_range() for quantizer in engine.activations())


class _Extremes:
    """What the batches show of one activation."""

    def __init__(self, quantizer: Quantizer, device: torch.device) -> None:
        self.quantizer, self.device, self.seen = quantizer, device, empty_statistics(device)
        self.batch = empty_statistics(device)
        self.sums = torch.zeros(3, dtype=torch.float32, device=device)  # Of each batch's two extremes, and of ones.
        self.sample_peak = self.sums.new_full((), math.inf)

    def add(self, x: Tensor) -> None:
        self.batch = self.batch.to(x.device)  # Layers may lie on several devices.
        kernels.observe(x, self.batch)
        if self.quantizer.keeps_range and rule_of(self.quantizer.format).update and x.numel():
            x = torch.atleast_2d(x)
            low, high = kernels.min_max(x, (len(x), *[1] * (x.dim() - 1)))
            peak = torch.maximum(-low, high).clamp_min(0).flatten().sort().values[len(x) // 2]
            self.sample_peak = torch.minimum(self.sample_peak, peak.to(self.sample_peak))

    def end_batch(self) -> None:
        (low, high, others), seen = self.batch.to(self.device), self.seen
        self.seen = torch.stack([torch.minimum(seen[0], low), torch.maximum(seen[1], high), seen[2] + others])
        self.sums += torch.stack([*with_zero(low, high), (low <= high).float()]).abs()
        self.batch = empty_statistics(self.batch.device)

    def set_anchor(self, row: Tensor, sample_peak: Tensor) -> None:
        """Tell the quantizer for which data its range was chosen, given that of all ranks."""
        if self.quantizer.keeps_range and (anchor := self.quantizer.range().anchor) is not None:
            greatest = torch.stack(with_zero(row[0], row[1])).abs()
            usual = self.sums[:2] / self.sums[2] if rule_of(self.quantizer.format).averages else greatest
            ends = self.quantizer.range().ends.to(self.device)
            anchor.copy_(anchor_for(ends, greatest, torch.minimum(usual, greatest), sample_peak))


def set_ranges(engine: Engine, batches: Iterable[Inputs], method: str = DEFAULT_METHOD) -> None:
    activations = [quantizer for quantizer in engine.quantizers.values() if quantizer.calibrates]
    device = device_of(engine.root)
    extremes = {quantizer.name: _Extremes(quantizer, device) for quantizer in activations}
    searches = {q.name: SEARCHES[name] for q in activations if (name := rule_of(q.format).search or method) in SEARCHES}
    histograms = {name: Histogram() for name in searches}

    def observe(quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        if quantizer.name in extremes:
            extremes[quantizer.name].add(own_part(result.values))
        if quantizer.name in histograms:
            histograms[quantizer.name].add(own_part(result.values))

    def one_by_one() -> Iterator[Inputs]:
        for inputs in batches:
            yield inputs
            for each in extremes.values():
                each.end_batch()

    with evaluating(engine.root):
        count = run_batches(engine, Observe(on_activation=observe), one_by_one())
    rows = reduce_statistics(torch.stack([each.seen for each in extremes.values()])) if extremes else torch.empty(0, 3)
    found = (rows[:, 0] <= rows[:, 1]).tolist()
    if not (any(found) if extremes else count):
        cause = "they held no finite value" if count else "there were none (a generator can be read only once)"
        raise QuantizationError(f"calibration needs batches of real inputs, but {cause}")
    engine.reset(keep_searched=True)
    if not extremes:
        return
    average_over_ranks([each.sums for each in extremes.values()])
    peaks = -max_over_ranks(-torch.stack([each.sample_peak for each in extremes.values()]))
    for quantizer, row, peak, has_data in zip(activations, rows, peaks, found, strict=True):
        if has_data and quantizer.name in searches:
            histogram = histograms[quantizer.name].over_ranks(row)
            quantizer.set_range(*searches[quantizer.name](histogram, quantizer.covering))
        elif has_data:
            quantizer.set_range(row[0], row[1])
        if has_data:
            extremes[quantizer.name].set_anchor(row, peak)
        if quantizer.keeps_range:
            quantizer.range().counts[1] = row[2]
