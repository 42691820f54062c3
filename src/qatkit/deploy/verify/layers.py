"""Comparing a file with the model layer by layer.

One code that lands on the other side of a tie changes everything after it, so comparing outputs alone can't tell
rounding from a fault. The model is therefore run with each activation, and each layer's result in float, replaced by
the runtime's own: every layer then has the same input on both sides, and must agree within one step, or within 40 dB.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.metrics import snr
from qatkit.formats.types import SMALLEST_SCALE, level_index
from qatkit.kernels import Grid
from qatkit.plan import module_of

_LEAST_SNR = 40.0  # For outputs from equal codes. Float rounding stays above 80 dB; one 8-bit step is near 35.
_MOST_FLIPPED = 0.25  # Rounding flips a few codes in a thousand. Many more, all by one step, is a wrong offset.
# In 256ths of a range. A kernel that truncates is off by half a step, and a wrong zero point by one.
_MOST_OFFSET = 0.6
_APPROXIMATED = ("softmax", "gelu", "interpolate")  # By short tables, or with weights of 10 bits.
_TIE = 0.02  # In steps. So close to a tie, a kernel's fixed-point multiplier may round either way.


class Fault(NamedTuple):
    """A way in which a file is not the model. ``where`` and ``detail`` make one sentence.

    Attributes:
        use: the index of the activation or the layer that differs, if one does.
        advice: what to do, unless that is to leave the layer in float.
        when: on which input, if not on the example.
    """

    where: str
    detail: str
    use: int | None = None
    advice: str | None = None
    when: str = ""


class LayerComparison:
    """Is given the model's values as it runs. ``theirs`` holds the runtime's, by the index of their use.

    Attributes:
        slack: as in ``Runtime``, and so is ``wide_slack``.
        approximated: the names of the results that even so may be off by a 256th of their range in 16 bits.
        compared: the indices of the uses that the runtime has shown.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        theirs: dict[int, Tensor],
        slack: int = 0,
        wide_slack: int = 0,
        advice: str | None = None,
    ) -> None:
        self.uses, self.theirs, self.slack, self.wide_slack = frozen.uses, theirs, slack, wide_slack
        self.advice = advice
        self.approximated = {site.result for site in frozen.engine.plan.sites() if site.kind in _APPROXIMATED}
        self.faults: list[Fault] = []
        self.compared: set[int] = set()

    def compare(self, index: int, values: Tensor, grid: Grid | None = None, unrounded: Tensor | None = None) -> None:
        """Note a fault if the runtime's values are not ours, and then take them for ours."""
        if (theirs := self.theirs.get(index)) is None or not values.numel():
            return
        self.compared.add(index)
        fits = theirs.shape == values.shape
        if (
            detail := self._other_codes(self.uses[index].name, values, theirs, grid, unrounded)
            if fits and grid is not None
            else difference(values, theirs)
        ):
            self.faults.append(Fault(self.uses[index].name, detail, index, self.advice))
        if fits:  # Through .data, so that the ops that share this tensor still find it quantized.
            values.data.copy_(theirs)

    def _other_codes(
        self, name: str, values: Tensor, theirs: Tensor, grid: Grid, unrounded: Tensor | None
    ) -> str | None:
        step = grid.output_step.abs().clamp_min(SMALLEST_SCALE)
        ours_at, theirs_at = (level_index(x / step, grid.levels) for x in (values, theirs))
        steps = torch.round(ours_at - theirs_at).abs().nan_to_num(math.inf)
        if unrounded is not None:  # Bytes that are scaled to [-1, 1] all lie on ties.
            steps[(unrounded - theirs).abs() <= (0.5 + _TIE) * step] = 0
        flipped, total = int(steps.count_nonzero()), steps.numel()
        is_wide = self.wide_slack and grid.qmax - grid.qmin > 255
        if slack := self.slack or int(is_wide and name in self.approximated):
            share = math.ceil((grid.qmax - grid.qmin + 1) / 256)  # So many steps are a 256th of the range.
            offset = float(((values - theirs) / step).mean().abs()) / share
            is_wrong = steps.max() > slack * share or (offset > _MOST_OFFSET and flipped > 16)
        elif is_wide:
            is_wrong = steps.max() > self.wide_slack
        else:
            is_wrong = steps.max() > 1 or flipped > max(_MOST_FLIPPED * total, 16)
        return f"differs in {flipped} of {total} codes, by up to {steps.max():.0f} steps" if is_wrong else None


def difference(ours: Tensor, theirs: Tensor) -> str | None:
    """Say how two results in float differ, if by more than rounding."""
    if theirs.shape != ours.shape:
        return f"has shape {list(theirs.shape)} in the file, not {list(ours.shape)}"
    ratio = snr([ours], [theirs])
    return f"is only {ratio:.1f} dB from the model's, given the same input" if ratio < _LEAST_SNR else None


def faulty_module(frozen: FrozenModel, fault: Fault) -> str | None:
    """Return the path of the module whose quantized op has the fault. None if that lies among ops in float."""
    if fault.use is None or frozen.uses[fault.use].hand_placed:
        return None
    layers = (frozen.layers[layer].site for layer, result in frozen.results().items() if result == fault.use)
    ops = (site for site in frozen.engine.plan.sites() if fault.where in (site.name, site.result))
    site = next(itertools.chain(layers, ops), None)
    return None if site is None else module_of(site.name.rpartition(":")[0], frozen.engine.layers)
