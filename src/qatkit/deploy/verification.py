"""Prove that a file computes what the model does.

One code that lands on the other side of a tie changes everything after it, so comparing outputs alone can't tell
rounding from a fault. The model is therefore run with each activation replaced by the runtime's own: every layer then
has the same input on both sides, and must agree within one step.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.deploy import placed
from qatkit.deploy.onnx import runtimes
from qatkit.deploy.script import Cursor, Script, ScriptedRun, Tap
from qatkit.formats.ranges import SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Write
from qatkit.targets import Target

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


def _e4m3_level(v: Tensor) -> Tensor:
    """Return how many FP8 levels ``v`` is from zero. Each doubling from 2^-6 on holds eight, as does all below."""
    exponent = torch.frexp(v.abs().clamp_min(2.0**-6)).exponent
    return v.sign() * (8 * (exponent + 5) + v.abs() / torch.exp2(exponent - 4.0))


class _Comparison(ScriptedRun):
    """``theirs`` holds, by use, the runtime's values."""

    def __init__(
        self, engine: Engine, cursor: Cursor, theirs: dict[int, Tensor], faults: list[tuple[str, str]]
    ) -> None:
        super().__init__(engine)
        self.cursor, self.theirs, self.faults = cursor, theirs, faults

    def placed(self, x: Tensor, grid: Grid) -> Tensor:
        name, is_weight = self.cursor.next_placed()
        values = kernels.fake_quantize(x, grid)
        if not is_weight:
            self.compare(name, values, grid)
        return values

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        result = super().activation(name, x, clip, write)
        if result.grid is not None:
            self.compare(name, result.values, result.grid)
        return result

    def compare(self, name: str, values: Tensor, grid: Grid) -> None:
        """Note a fault if the runtime's values are not ours within a step, then take them for ours."""
        index = self.cursor.next_activation(name)
        theirs, step = self.theirs.get(index), placed.output_step(grid).abs().clamp_min(SMALLEST_SCALE)
        if theirs is None or not values.numel():
            return
        if theirs.shape != values.shape:
            self.faults.append((name, f"has shape {list(theirs.shape)} in the file, not {list(values.shape)}"))
            return
        fp8 = grid.rounding == "e4m3"
        steps = (_e4m3_level(values / step) - _e4m3_level(theirs / step)) if fp8 else (values - theirs) / step
        steps = torch.round(steps).abs().nan_to_num(math.inf)
        flipped, total = int(steps.count_nonzero()), steps.numel()
        if steps.max() > 1 or flipped > max(_MOST_FLIPPED * total, 16):
            self.faults.append((name, f"differs in {flipped} of {total} codes, by up to {steps.max():.0f} steps"))
        # Through .data, so that the ops that share this tensor still find it quantized.
        values.data.copy_(theirs)


def _with_taps(path: Path, taps: dict[int, Tap]) -> Path:
    """Write, beside the file and its external data, a copy that also returns the codes of its activations."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    outputs = {output.name for output in model.graph.output}
    wanted = {tap.value: tap.dtype for tap in taps.values()}
    wanted |= {tap.scale: onnx.TensorProto.FLOAT for tap in taps.values() if tap.scale}
    for name, dtype in wanted.items():
        if name not in outputs:
            model.graph.output.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    copy = path.with_name(f"tapped.{path.name}")
    copy.write_bytes(model.SerializeToString())
    return copy


def _values(tapped: dict[str, np.ndarray], tap: Tap, grid: Grid) -> Tensor:
    found = torch.from_numpy(np.array(tapped[tap.value], np.float32))
    if tap.zero_point is None:
        return found
    return (found - tap.zero_point) * (torch.tensor(tapped[tap.scale]) if tap.scale else grid.scale.reshape(()))


def verify(
    path: Path,
    model: nn.Module,
    engine: Engine,
    example: Inputs,
    names: list[str],
    expected: dict[str, Tensor],
    script: Script,
    taps: dict[int, Tap],
    target: Target,
) -> Verdict:
    """Compare the file, whose inputs have ``names``, with the model's ``expected`` outputs on ``example``."""
    feeds = {name: tensor.numpy() for name, tensor in zip(names, example.copied().tensors(), strict=True)}
    plain = runtimes.run(path, feeds, target)
    tapped = runtimes.run(_with_taps(path, taps) if taps else path, feeds, target, exact=True)
    wanted = list(expected.values())
    shipped, probed = ([torch.from_numpy(np.asarray(run[name])) for name in expected] for run in (plain, tapped))
    values = {use: _values(tapped, tap, script.activations[use].grid) for use, tap in taps.items()}
    cursor, faults = Cursor(script), list[tuple[str, str]]()
    with engine.running(lambda e, _: _Comparison(e, cursor, values, faults)):
        forced = list(tensors_in(example.copied().call(model)))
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
