"""Walking through a model's layers in order, with what each gets in the float model and in the quantized one."""

import itertools
from collections.abc import Collection, Iterator

from qatkit.recording.inputs import Inputs
from qatkit.run.runner import FLOAT, Handler
from qatkit.run.simulation import SIMULATE, Simulate
from qatkit.tuning.layers import PRODUCTS, InputRows, InputSample, Layer
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import LayerCall, Walker

_STAGES = 8  # In a model without blocks each runs the batches from the start, so a limit keeps the time linear.
_SAMPLE_BYTES = 1 << 30  # The most that one run of the batches gathers, unless one layer needs more.
_STORED_BYTES = 1 << 28  # For the results of finished blocks, in each of the two walks.


def with_rows(
    tuned: Walker, original: Walker, layers: list[Layer], batches: list[Inputs], float_only: Collection[str] = ()
) -> Iterator[tuple[Layer, InputRows]]:
    """Yield each layer with its rows. What the caller changes in a layer shows in the rows of later stages.

    The layers in ``float_only`` get the float model's rows on both sides, so they make up for no error but their own.
    """
    ours = Walk(tuned, batches, SIMULATE, room=_STORED_BYTES)
    theirs = Walk(original, batches, FLOAT, room=_STORED_BYTES)
    exact, rest = dict[str, InputSample](), layers
    while rest:
        exact = exact or _sample(theirs, FLOAT, _fitting(rest))
        stages_left = max(1, round(_STAGES * len(rest) / len(layers)))
        count = min(len(exact), max(1, round(len(rest) / stages_left)))
        stage, rest = rest[:count], rest[count:]
        for layer in (layer for layer in stage if layer.name in float_only):
            if (found := exact.pop(layer.name).rows).shape[1]:
                yield layer, InputRows(found, found.clone())
        stage = [layer for layer in stage if layer.name not in float_only]
        waiting = {layer.name for layer in (*stage, *rest)}  # Their weights stay in float for now.
        quantized = _sample(ours, Simulate(None, waiting, requantizes=False), stage)
        for layer in stage:
            rows = _paired(quantized.pop(layer.name), exact.pop(layer.name))
            if rows.exact.shape[1]:
                yield layer, rows


def _sample(walk: Walk, handler: Handler, layers: list[Layer]) -> dict[str, InputSample]:
    samples = {layer.name: InputSample(layer) for layer in layers}

    def add(use: LayerCall) -> None:
        sample = samples[use.name]
        if use.site.axis == sample.layer.site.axis:
            sample.add(use.call, use.masks)

    if layers:
        walk.visit({layer.name: len(layer.biases) for layer in layers}, add, handler, PRODUCTS)
    return samples


def _fitting(layers: list[Layer]) -> list[Layer]:
    """Return as many of the first layers as there is memory to sample at once."""
    totals = itertools.accumulate(4 * layer.groups * layer.inputs * layer.most_rows for layer in layers)
    return layers[: max(1, sum(total <= _SAMPLE_BYTES for total in totals))]


def _paired(ours: InputSample, theirs: InputSample) -> InputRows:
    # Where quantization changes the routing, as among experts, the two runs' rows do not pair up.
    return InputRows(ours.rows if ours.keys.equal(theirs.keys) else theirs.rows, theirs.rows)
