"""Prove that a file computes what the model does.

One code that lands on the other side of a tie changes everything after it, so comparing outputs alone can't tell
rounding from a fault. The model is therefore run with each activation replaced by the runtime's own: every layer then
has the same input on both sides, and must agree within one step.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.deploy.frozen import Cursor, FrozenModel
from qatkit.deploy.writer import Outputs
from qatkit.formats.types import NUMBER_TYPES, SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import Call, tensors_in
from qatkit.run.observing import Observe
from qatkit.run.runner import OnGrid, Runner
from qatkit.run.simulation import SIMULATE

_LEAST_SNR = 40.0  # For outputs from equal codes. Float rounding stays above 80 dB; one 8-bit step is near 35.
_MOST_FLIPPED = 0.25  # Rounding flips a few codes in a thousand. Many more, all by one step, is a wrong offset.


class Verdict(NamedTuple):
    snr: float
    agreement: float | None
    mismatch: str | None
    detail: str = ""


def snr(expected: list[Tensor], found: list[Tensor]) -> float:
    """Return the signal-to-noise ratio in dB of the worst of ``found``. Equal infinities and NaNs are no noise."""
    worst = math.inf
    for want, got in zip(expected, found, strict=True):
        if want.shape != got.shape:
            return -math.inf
        want, got = want.double(), got.double()
        same = (want == got) | (want.isnan() & got.isnan())
        noise = torch.where(same, 0.0, want - got).square().sum().item()
        # A mask's -1e38 in an output must not drown the errors beside it.
        signal = torch.where(same & ~(want.abs() < 1e30), 0.0, want).square().sum().item()
        if noise != 0:
            worst = min(worst, 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf)
    return worst


class _Comparison:
    """Follows a run of the model. ``theirs`` holds, by use, the runtime's values."""

    def __init__(self, frozen: FrozenModel, theirs: dict[int, Tensor]) -> None:
        self.cursor, self.theirs, self.quantizers = Cursor(frozen), theirs, frozen.engine.quantizers
        self.faults: list[tuple[str, str]] = []

    def op(self, run: Runner, call: Call) -> Any:
        result = run.dispatch(call)
        if call.func is kernels.fake_quantize:
            self.compare(self.cursor.next(None), result, call.args[1])
        return result

    def site(self, site: Site, call: Call, input_grid: Grid | None) -> None:
        for name in site.weights:
            if name and self.quantizers[name].rounds:
                self.cursor.next(site.name)

    def activation(self, quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        if result.grid is not None:
            grid = result.grid.map(lambda scales: quantizer.groups.expand(scales, result.values.shape))
            self.compare(self.cursor.next(quantizer.name), result.values, grid)

    def compare(self, index: int, values: Tensor, grid: Grid) -> None:
        """Note a fault if the runtime's values are not ours within a step, then take them for ours."""
        name, theirs = self.cursor.uses[index].name, self.theirs.get(index)
        if theirs is None or not values.numel():
            return
        if theirs.shape != values.shape:
            self.faults.append((name, f"has shape {list(theirs.shape)} in the file, not {list(values.shape)}"))
            return
        step = grid.output_step.abs().clamp_min(SMALLEST_SCALE)
        place = next(number.place for number in NUMBER_TYPES.values() if number.levels == grid.levels)
        steps = torch.round(place(values / step) - place(theirs / step)).abs().nan_to_num(math.inf)
        flipped, total = int(steps.count_nonzero()), steps.numel()
        if steps.max() > 1 or flipped > max(_MOST_FLIPPED * total, 16):
            self.faults.append((name, f"differs in {flipped} of {total} codes, by up to {steps.max():.0f} steps"))
        # Through .data, so that the ops that share this tensor still find it quantized.
        values.data.copy_(theirs)


def verify(frozen: FrozenModel, found: Outputs) -> Verdict:
    """Compare what a runtime made of the example with what the model makes of it."""
    expected, comparison = frozen.outputs, _Comparison(frozen, found.activations)
    wanted, faults = list(expected.values()), comparison.faults
    shipped, probed = ([run[name] for name in expected] for run in (found.shipped, found.probed))
    with frozen.engine.running(
        Observe(SIMULATE, comparison.activation, comparison.site, lambda _: None, comparison.op)
    ):
        forced = list(tensors_in(frozen.example.run(frozen.model)))
    for name, ours, theirs in zip(expected, forced, probed, strict=True):
        if (ratio := snr([ours], [theirs])) < _LEAST_SNR:
            faults.append((name, f"is only {ratio:.1f} dB from the model's, given the same codes before it"))
    overall = snr(wanted, shipped)
    # Returning the codes can keep the runtime from an optimization, so the file as it ships has to be as good.
    if overall < min(snr(wanted, probed) - 10, 20):
        faults.append(
            (next(iter(expected)), f"is only {overall:.1f} dB from the model's once the runtime optimizes it")
        )
    first, ours = shipped[0], wanted[0]
    agreement = None
    if ours.is_floating_point() and ours.shape == first.shape and ours.dim() and ours.numel():
        axis = 1 if ours.dim() > 3 else -1
        agreement = (ours.argmax(axis) == first.argmax(axis)).float().mean().item()
    return Verdict(overall, agreement, *(faults[0] if faults else (None, "")))
