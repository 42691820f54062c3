"""``calibrate``: ranges from data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qatkit import kernels
from qatkit.formats.format import rule_of
from qatkit.quantizers.anchors import Survey, anchor_for
from qatkit.quantizers.bank import reduce_statistics
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import Clip, Quantizer, empty_statistics
from qatkit.quantizers.search import SEARCHES
from qatkit.recording.inputs import Inputs, check_batches
from qatkit.run.engine import Engine, engine_of
from qatkit.run.observing import Observe
from qatkit.run.runner import OnGrid
from qatkit.snapshots import device_of, evaluating
from qatkit.support.checks import check_choice
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.sharding import own_part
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
    if target_named(engine.plan.target).is_for_language_models and not engine.activations():
        return
    set_ranges(engine, inputs_of(engine, track(check_batches(batches), "Calibrating")), method)


def is_calibrated(engine: Engine) -> bool:
    """Whether data has set the ranges. A branch that it never took may still have none."""
    return not engine.activations() or any(quantizer.has_range() for quantizer in engine.activations())


def set_ranges(engine: Engine, batches: Iterable[Inputs], method: str = DEFAULT_METHOD) -> None:
    activations = [quantizer for quantizer in engine.quantizers.values() if quantizer.calibrates]
    device = device_of(engine.root)
    seen = {quantizer.name: empty_statistics(device) for quantizer in activations}
    survey = Survey([q.name for q in activations if q.keeps_range and rule_of(q.format).update], device)
    searches = {q.name: SEARCHES[name] for q in activations if (name := rule_of(q.format).search or method) in SEARCHES}
    histograms = {name: Histogram() for name in searches}

    def observe(quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        if quantizer.name in seen:
            seen[quantizer.name] = seen[quantizer.name].to(result.values.device)  # Layers may lie on several devices.
            kernels.observe(own_part(result.values), seen[quantizer.name])
            survey.add(quantizer.name, own_part(result.values))
        if quantizer.name in histograms:
            histograms[quantizer.name].add(own_part(result.values))

    with evaluating(engine.root):
        count = run_batches(engine, Observe(on_activation=observe), survey.over(batches))
    rows = reduce_statistics(torch.stack([row.to(device) for row in seen.values()])) if seen else torch.empty(0, 3)
    found = (rows[:, 0] <= rows[:, 1]).tolist()
    if not (any(found) if seen else count):
        cause = "they held no finite value" if count else "there were none (a generator can be read only once)"
        raise QuantizationError(f"calibration needs batches of real inputs, but {cause}")
    engine.reset(keep_searched=True)
    steps = survey.over_ranks()
    for quantizer, row, has_data in zip(activations, rows, found, strict=True):
        if has_data and quantizer.name in searches:
            histogram = histograms[quantizer.name].over_ranks(row)
            quantizer.set_range(*searches[quantizer.name](histogram, quantizer.covering))
        elif has_data:
            quantizer.set_range(row[0], row[1])
        if has_data and quantizer.name in steps and (anchor := quantizer.range().anchor) is not None:
            averages = rule_of(quantizer.format).averages
            anchor.copy_(anchor_for(quantizer.range().ends, row[:2], steps[quantizer.name], averages))
        if quantizer.keeps_range:
            quantizer.range().counts[1] = row[2]
