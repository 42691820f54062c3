"""``calibrate``: ranges from data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.checks import check_choice
from qatkit.errors import QuantizationError
from qatkit.progress import track
from qatkit.quantizers.advance import reduce_statistics
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.quantizer import empty_statistics
from qatkit.quantizers.search import SEARCHES
from qatkit.recording.inputs import Inputs, check_batches, device_of, evaluating
from qatkit.recording.record import keeping_buffers
from qatkit.run.engine import Engine, engine_of
from qatkit.run.simulation import Clip, OnGrid, Write, clamp
from qatkit.sharding import own_part
from qatkit.tuning.batches import FloatRun, inputs_of, run_batch

METHODS = ("minmax", *SEARCHES)
DEFAULT_METHOD = "mse"


class _Observation(FloatRun):
    """Runs the float model, and shows each activation that has a quantizer to its statistics."""

    def __init__(self, engine: Engine, seen: dict[str, Tensor], histograms: dict[str, Histogram]) -> None:
        super().__init__(engine)
        self.seen, self.histograms = seen, histograms

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        x = clamp(x, clip, write)
        if name in self.seen and self.is_new(name, x):
            part = own_part(x)
            kernels.observe(part, self.seen[name])
            if name in self.histograms:
                self.histograms[name].add(part)
        return OnGrid(x, None)


def calibrate(model: nn.Module, batches: Iterable[Any], *, method: str = DEFAULT_METHOD) -> None:
    """Set the ranges of a prepared model afresh, from the float model's activations on ``batches``.

    Weights, batch-norm statistics and the train/eval mode are left as they were. If anything fails, so are the ranges.

    Args:
        batches: any iterable. From each batch this takes as many leading items, or the same keys, as the example had.
        method: ``"mse"`` searches for the range with the least squared error, and ``"ifmr"`` does so near the
            extremes. ``"minmax"`` covers every finite value, ``"percentile"`` all but one in ten thousand at each end,
            and ``"kl"`` clips where the histogram changes least.
    """
    engine = engine_of(model)
    check_choice("calibrate", "method", method, METHODS)
    set_ranges(engine, inputs_of(engine, track(check_batches(batches), "Calibrating")), method)


def is_calibrated(engine: Engine) -> bool:
    """Whether data has set the ranges. A branch that it never took may still have none."""
    needing = [quantizer for quantizer in engine.activations() if not quantizer._opaque]
    return not needing or any(quantizer._has_range() for quantizer in needing)


def set_ranges(engine: Engine, batches: Iterable[Inputs], method: str = DEFAULT_METHOD) -> None:
    activations = [quantizer for quantizer in engine.quantizers.values() if quantizer._calibrates]
    seen = {quantizer.name: empty_statistics(device_of(engine.root)) for quantizer in activations}
    searches = {q.name: SEARCHES[name] for q in activations if (name := q._rule.search or method) in SEARCHES}
    histograms = {name: Histogram() for name in searches}
    count = 0
    with (
        evaluating(engine.root),
        keeping_buffers(engine.root),
        engine.running(lambda e, _: _Observation(e, seen, histograms)),
    ):
        for count, inputs in enumerate(batches, 1):
            run_batch(engine.root, inputs.copied(), count - 1)
    rows = reduce_statistics(torch.stack(list(seen.values()))) if seen else torch.empty(0, 3)
    found = (rows[:, 0] <= rows[:, 1]).tolist()
    if not (any(found) if seen else count):
        cause = "they held no finite value" if count else "there were none (a generator can be read only once)"
        raise QuantizationError(f"calibration needs batches of real inputs, but {cause}")
    engine.reset()
    for quantizer, row, has_data in zip(activations, rows, found, strict=True):
        if has_data and quantizer.name in searches:
            histogram = histograms[quantizer.name].over_ranks(row)
            quantizer._start(*searches[quantizer.name](histogram, quantizer._covering))
        elif has_data:
            quantizer._start(row[0], row[1])
        quantizer._count_nonfinite(row[2])
