"""Choosing activation ranges by what they cost the model's outputs, rather than the activation itself.

A transformer's few huge values fill a range, yet the outputs may hardly depend on them. With g the gradient of a random
projection of the outputs, an error e in an activation costs (Σ g·e)² on average. Clipping errors all point one way, so
they are summed within a row of the batch before they are squared. Rounding errors are independent.
"""

import math
from functools import partial

import torch
from torch import Tensor

from qatkit.formats.format import rule_of, type_of
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.runner import Handler, OnGrid, Runner, Write, clamp
from qatkit.support.collectives import copy_from_first_rank
from qatkit.support.errors import first_line, warn
from qatkit.tuning.hessian import GradientTaps
from qatkit.tuning.sensitivity import undone_if_worse

_MOST_BATCHES = 8
_PER_OCTAVE = 4
_CANDIDATES = 21  # Each end is tried from twice its present value down to a sixteenth.
_PRESENT = _PER_OCTAVE
_BINS = 56  # Magnitudes are counted down to 2⁻¹³ of an end.
_LEAST_GAIN = 0.8  # A cost must fall below this share, or the gain may be the projection's luck.


class _Costs:
    """What each pair of ends would cost one quantizer. Tensors with a first axis of 2 have the low side first.

    The sums are kept on the CPU: MPS has no float64, and CUDA's ``cumsum`` is not deterministic in every release.
    """

    def __init__(self, quantizer: Quantizer) -> None:
        grid = quantizer.stored_grid()
        zero = 0 if grid.zero_point is None else grid.zero_point.round()
        ends = torch.stack([(zero - grid.qmin) * grid.scale, (grid.qmax - zero) * grid.scale]).view(2, 1)
        self.quantizer, self.ends = quantizer, ends
        self.edges = ends.cpu().double() * torch.exp2(1 - torch.arange(_BINS, device="cpu") / _PER_OCTAVE)
        self.clipping = self.edges.new_zeros(_CANDIDATES, _CANDIDATES)
        self.weight, self.power = self.edges.new_zeros(2, _BINS), self.edges.new_zeros(2, _BINS)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """Bin k of a side holds the magnitudes between its edges k and k − 1."""
        x, gradient = (t.float().nan_to_num(0, 0, 0).reshape(len(x) if x.dim() > 1 else 1, -1) for t in (x, gradient))
        above, (depth, height) = x > 0, self.ends.to(x.device)
        octaves = (x.abs() / torch.where(above, height, depth)).nan_to_num_(0).clamp_(min=1e-9).log2_()
        bins = octaves.neg_().add_(1).mul_(_PER_OCTAVE).ceil_().clamp_(0, _BINS - 1).add_(above, alpha=_BINS).long()

        def by_bin(values: Tensor) -> Tensor:
            return values.new_zeros(len(x), 2 * _BINS).scatter_add_(1, bins, values).view(-1, 2, _BINS).cpu().double()

        products = gradient * x
        ends = (self.edges * self.edges.new_tensor([[-1], [1]]))[:, :_CANDIDATES]
        slope, product = (by_bin(values)[..., :_CANDIDATES].cumsum(2) for values in (gradient, products))
        shifts = ends * slope - product
        self.clipping += (shifts[:, 0, :, None] + shifts[:, 1, None, :]).square().sum(0)
        self.weight += by_bin(gradient.square()).sum(0)
        self.power += by_bin(products.square_()).sum(0)

    def best(self) -> tuple[Tensor, Tensor] | None:
        """Return the ends that cost the least, if they are clearly better than the present ones."""
        low, high = torch.meshgrid(-self.edges[0, :_CANDIDATES], self.edges[1, :_CANDIDATES], indexing="ij")
        steps = self.quantizer.covering(low.float(), high.float()).scale.double()
        # A value far below one step rounds to zero, so its error is no more than itself.
        rounding = torch.minimum(steps[..., None, None].square() / 12 * self.weight, self.power).sum((2, 3))
        costs = (self.clipping + rounding).nan_to_num(math.inf, math.inf)
        if self.quantizer.format.symmetric:
            costs = torch.where(torch.eye(_CANDIDATES, dtype=torch.bool, device=costs.device), costs, math.inf)
        best = int(costs.argmin())
        if not costs.flatten()[best] < _LEAST_GAIN * costs[_PRESENT, _PRESENT]:
            return None
        return low.flatten()[best].float(), high.flatten()[best].float()


class _Tapping(Handler):
    def __init__(self, costs: dict[str, _Costs]) -> None:
        self.costs, self.taps = costs, GradientTaps()

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        if quantizer.name in self.costs and x.numel():
            # A tensor that several ops read has one error, so they share its tap.
            tapped = None if write == "must" else run.recall(x, (quantizer.name, clip))
            if tapped is None:
                take = partial(self.costs[quantizer.name].add, clamp(x.detach().clone(), clip, "must"))
                tapped = self.taps.tap(x, take, in_place=write == "must")
                if tapped is not x:
                    run.remember(x, (quantizer.name, clip), tapped)
            x = tapped
        return super().activation(run, quantizer, x, clip, write)


def _is_searched(quantizer: Quantizer) -> bool:
    settled = quantizer.frozen or not quantizer.enabled or quantizer.learned is not None
    settled |= rule_of(quantizer.format).fixed is not None
    return not settled and type_of(quantizer.format).is_integer and quantizer.has_range()


def choose_clipping(engine: Engine, batches: list[Inputs]) -> None:
    """Move the ranges of a calibrated model, and put them back if a run shows that its outputs got no better."""
    costs = {q.name: _Costs(q) for q in engine.activations() if _is_searched(q)}
    if not costs:
        return
    batches, tapping = batches[:_MOST_BATCHES], _Tapping(costs)
    # The check below is of the squared error, so that is the loss here too.
    if failure := tapping.taps.run(engine, tapping, batches, by_divergence=False):
        warn(f"clipping keeps the ranges that the model's backward did not reach ({first_line(failure)})")
    with undone_if_worse(engine, batches, engine):
        for cost in costs.values():
            if ends := cost.best():
                cost.quantizer.set_range(*ends)
        copy_from_first_rank(list(engine.buffers()))
