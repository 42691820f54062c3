"""Prove that a file computes what the model does.

One code that lands on the other side of a tie changes everything after it, so comparing outputs alone can't tell
rounding from a fault. The model is therefore run with each activation, and each layer's result in float, replaced by
the runtime's own: every layer then has the same input on both sides, and must agree within one step, or within 40 dB.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.deploy.freeze import state
from qatkit.deploy.freeze.frozen import Cursor, FrozenModel
from qatkit.deploy.writers.writer import Outputs, writer_of
from qatkit.formats.types import NUMBER_TYPES, SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.plan import Site, module_of
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import WEIGHTED, Call, tensors_in
from qatkit.run.runner import Grids, OnGrid, Runner, Write
from qatkit.run.simulation import Simulate

_LEAST_SNR = 40.0  # For outputs from equal codes. Float rounding stays above 80 dB; one 8-bit step is near 35.
_MOST_FLIPPED = 0.25  # Rounding flips a few codes in a thousand. Many more, all by one step, is a wrong offset.
_MOST_OFFSET = (
    0.6  # In 256ths of a range. A kernel that truncates is off by half a step, and a wrong zero point by one.
)
_LIMITS = frozenset({"clamp", "clamp_max", "minimum", "min", "where"})


class Fault(NamedTuple):
    """``use`` is the index of the activation or the layer that differs, if one does."""

    where: str
    detail: str
    use: int | None = None


class Verdict(NamedTuple):
    """``compared`` holds the indices of the uses that the runtime showed."""

    snr: float
    agreement: float | None
    fault: Fault | None
    compared: set[int]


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


def agrees(expected: Tensor, found: Tensor) -> Tensor | None:
    """Return whether each prediction is the same: an integer, or the greatest of several scores. None without any."""
    if expected.shape != found.shape or not expected.numel():
        return None
    if not expected.is_floating_point():
        return expected == found
    axis = 1 if expected.dim() > 3 else -1
    return expected.argmax(axis) == found.argmax(axis) if expected.dim() and expected.shape[axis] > 1 else None


def not_finite(frozen: FrozenModel) -> str | None:
    """Name a stored tensor that is not finite. A mask may hold -inf, and a limit +inf."""
    for name, parameter in frozen.model.named_parameters():
        is_mask = "mask" in name and not parameter.requires_grad
        if not (parameter.isfinite() | (is_mask & parameter.isneginf())).all():
            return name
    for name, tensor in (state.buffers(frozen.model) | state.attributes(frozen.model)).items():
        if (kinds := frozen.readers.get(id(tensor))) and isinstance(tensor, Tensor) and tensor.is_floating_point():
            may_mask = not any(kind in {*WEIGHTED, "mul", "div"} or kind.endswith("norm") for kind in kinds)
            allowed = (may_mask & tensor.isneginf()) | (bool(kinds & _LIMITS) & tensor.isposinf())
            if not (tensor.isfinite() | allowed).all():
                return name
    grids = ((use.name, use.grid.scale) for use in frozen.activations.values() if use.constant)
    scales = (*grids, *((layer.weight.name, layer.weight.scale) for layer in frozen.layers.values()))
    return next((f"the scale of {name}" for name, scale in scales if not scale.isfinite().all()), None)


class _Comparison(Simulate):
    """Follows a run of the model. ``theirs`` holds, by use, the runtime's values.

    Attributes:
        unfolded: by id, each result whose batch norm the file has folded and is yet to run, with the layer's index.
    """

    def __init__(self, frozen: FrozenModel, theirs: dict[int, Tensor]) -> None:
        super().__init__()
        self.cursor, self.theirs, self.layers = Cursor(frozen), theirs, frozen.layers
        self.as_trained, self.unfolded = frozen.as_trained(), dict[int, tuple[Tensor, int]]()
        self.slack = writer_of(frozen.target).slack
        self.faults: list[Fault] = []
        self.compared: set[int] = set()

    def op(self, run: Runner, call: Call) -> Any:
        result = run.dispatch(call)
        if call.func is kernels.fake_quantize:
            self.compare(self.cursor.next(None), result, call.args[1])
        return result

    def unplanned(self, run: Runner, name: str) -> None:
        pass

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        self.as_trained(site, call)
        uses = [self.cursor.next(site.name) for name in site.weights if name and run.engine.quantizers[name].rounds]
        waiting = self.unfolded.pop(id(call.operands()[0]), None) if site.folded else None
        result = super().compute(run, site, call, grids)
        if uses and self.layers[uses[0]].site.fold is not None:
            self.unfolded[id(result)] = result, uses[0]
        elif uses:
            self.compare(uses[0], next(tensors_in(result)))
            self.compared.update(uses if uses[0] in self.compared else ())
        elif waiting is not None:
            self.compare(waiting[1], result)
        return result

    def activation(
        self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write, small: int = 0
    ) -> OnGrid:
        result = super().activation(run, quantizer, x, clip, write)
        if result.grid is not None:
            grid = result.grid.map(lambda scales: quantizer.groups.expand(scales, result.values.shape))
            self.compare(self.cursor.next(quantizer.name), result.values, grid)
        return result

    def compare(self, index: int, values: Tensor, grid: Grid | None = None) -> None:
        """Note a fault if the runtime's values are not ours, then take them for ours."""
        name, theirs = self.cursor.uses[index].name, self.theirs.get(index)
        if theirs is None or not values.numel():
            return
        self.compared.add(index)
        if fault := difference(values, theirs) if grid is None or theirs.shape != values.shape else None:
            self.faults.append(Fault(name, fault, index))
        if theirs.shape != values.shape:
            return
        if grid is not None:
            step = grid.output_step.abs().clamp_min(SMALLEST_SCALE)
            place = next(number.place for number in NUMBER_TYPES.values() if number.levels == grid.levels)
            steps = torch.round(place(values / step) - place(theirs / step)).abs().nan_to_num(math.inf)
            flipped, total = int(steps.count_nonzero()), steps.numel()
            if self.slack:
                unit = math.ceil((grid.qmax - grid.qmin + 1) / 256)
                offset = float(((values - theirs) / step).mean().abs()) / unit
                is_wrong = steps.max() > self.slack * unit or (offset > _MOST_OFFSET and flipped > 16)
            else:
                is_wrong = steps.max() > 1 or flipped > max(_MOST_FLIPPED * total, 16)
            if is_wrong:
                detail = f"differs in {flipped} of {total} codes, by up to {steps.max():.0f} steps"
                self.faults.append(Fault(name, detail, index))
        # Through .data, so that the ops that share this tensor still find it quantized.
        values.data.copy_(theirs)


def difference(ours: Tensor, theirs: Tensor) -> str | None:
    if theirs.shape != ours.shape:
        return f"has shape {list(theirs.shape)} in the file, not {list(ours.shape)}"
    ratio = snr([ours], [theirs])
    return f"is only {ratio:.1f} dB from the model's, given the same input" if ratio < _LEAST_SNR else None


def compare(frozen: FrozenModel, inputs: dict[str, Tensor], found: Outputs | None) -> _Comparison:
    """Compare, layer by layer, what a runtime made of ``inputs``. Without that, only see that the model takes them."""
    comparison = _Comparison(frozen, {} if found is None else found.activations)
    with frozen.engine.running(comparison):
        forced = frozen.run(inputs)
    comparison.cursor.finish()
    if found is not None:
        for name, ours in forced.items():
            if fault := difference(ours, found.probed[name]):
                comparison.faults.append(Fault(name, fault))
            elif (shipped := found.shipped[name]).shape != ours.shape or shipped.isnan().any() > ours.isnan().any():
                comparison.faults.append(Fault(name, "has NaN or another shape once the runtime optimizes the file"))
    return comparison


def faulty_module(frozen: FrozenModel, fault: Fault) -> str | None:
    """Return the path of the module whose quantized op has the fault. None if that lies among ops in float."""
    if fault.use is None or frozen.uses[fault.use].hand_placed:
        return None
    layers = (frozen.layers[layer].site for layer, result in frozen.results().items() if result == fault.use)
    ops = (site for site in frozen.engine.plan.sites() if fault.where in (site.name, site.result))
    site = next(itertools.chain(layers, ops), None)
    return None if site is None else module_of(site.name.rpartition(":")[0], frozen.engine.layers)


def verify(frozen: FrozenModel, found: Outputs) -> Verdict:
    """Compare what a runtime made of the example with what the model makes of it, end to end as well."""
    with state.kept(frozen.model):
        comparison = compare(frozen, frozen.inputs, found)
    expected, faults = frozen.outputs, comparison.faults
    wanted = list(expected.values())
    shipped, probed = ([run[name] for name in expected] for run in (found.shipped, found.probed))
    overall = snr(wanted, shipped)
    # Returning the codes can keep the runtime from an optimization, so the file as it ships has to be as good.
    if overall < min(snr(wanted, probed) - 10, 20):
        detail = f"is only {overall:.1f} dB from the model's once the runtime optimizes it"
        faults.append(Fault(next(iter(expected)), detail))
    same = agrees(wanted[0], shipped[0])
    agreement = None if same is None else same.float().mean().item()
    return Verdict(overall, agreement, next(iter(faults), None), comparison.compared)
