"""The error that GPTQ leaves in a few rows of a weight, measured on text that no Hessian has seen.

``Judge`` compares changes of channels by it, and the bit allocator compares number types.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.types import GGML_TYPES, NumberType
from qatkit.quantizers.gptq import Cholesky
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.calls import output_axis
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import HeldRows
from qatkit.tuning.rounding.language import block_of, input_factors, output_factors
from qatkit.tuning.smoothing.factors import Change, changed
from qatkit.tuning.walker import Walker

SAMPLED_ROWS = 128
_MARGIN = 1.5  # In standard errors.
_CAPPED_SHARE = 32  # One token in so many has its gradient shortened.
_TINY = 1e-30


RowErrors = Callable[[Tensor, NumberType], Tensor]
"""Rounds some rows of a weight to a number type, and returns their errors."""


def row_errors(hessian: Hessian, steps: Sequence[Tensor] = ()) -> RowErrors:
    """Round with GPTQ, after the weight's inputs have taken these ``steps``, or plainly without an input Hessian."""

    @functools.cache
    def factors(block: int) -> Cholesky | None:
        moment = None if hessian.inputs is None else changed_moments(hessian.inputs[None], steps)[0]
        return input_factors(moment, hessian.rows, block)

    return lambda rows, number: round_blocks(rows, number, factors(block_of(number))).values() - rows


class Verdict(NamedTuple):
    """By how much a change lowers the cost, and the variance that the samples of rows and of tokens give to that."""

    gain: float
    variance: float

    @property
    def wins(self) -> bool:
        return self.gain > _MARGIN * self.variance**0.5


class Cost(NamedTuple):
    """The rise in KL divergence by held token, and the weights' part of that by sampled row."""

    by_token: list[Tensor]
    by_row: list[Tensor]

    def against(self, before: "Cost") -> Verdict:
        """A token or a row that is costly either way adds no noise. Only one that gains more than its share does."""
        variance = 0.0
        for old, new in zip(before.samples(), self.samples(), strict=True):
            variance += float((new - old * new.sum() / old.sum().clamp_min(_TINY)).square().sum())
        return Verdict(float(sum(map(torch.sum, before.by_token)) - sum(map(torch.sum, self.by_token))), variance)

    def samples(self) -> list[Tensor]:
        has_same_tokens = len({len(each) for each in self.by_token}) == 1
        return [*([torch.stack(self.by_token).sum(0)] if has_same_tokens else self.by_token), *self.by_row]


class Judge:
    """Rounds a sample of each layer's rows. The rounding of its inputs counts too, where recipe or runtime does that.

    A change is applied to the Hessians and the held rows, so that no batch has to run again.
    """

    def __init__(
        self,
        walker: Walker,
        hessians: Mapping[str, Hessian],
        held: Mapping[str, HeldRows],
        read: Callable[[str], Tensor],
    ) -> None:
        """``read`` gives a weight on the device, or of a table as many rows as its held gradients have columns."""
        self.weights, self.hessians, self._read = walker.weights, hessians, read
        self.held = {name: HeldRows(x, _capped(gradients)) for name, (x, gradients) in held.items()}
        self._at_inputs: dict[str, Tensor] = {}
        self._axes, self._unchanged = input_axes(walker), dict[str, tuple[Tensor, Tensor]]()

    def matrix(self, name: str) -> Tensor:
        return self._read(name).movedim(self._axes[name], 1)

    def cost(self, names: Collection[str], change: Change) -> Cost:
        cost, moment = Cost([], []), None
        for name in names:
            hessian, (x, gradients), number = self.hessians[name], self.held[name], self.weights.quantizers[name].number
            inputs, outputs = steps_of(change, name, self._axes[name], x.device)
            if hessian.inputs is not moment:  # Layers that read the same input share its factors.
                moment, errors_of = hessian.inputs, row_errors(hessian, inputs)
            x, matrix = changed(x, 1, inputs, opposite=True), changed(self.matrix(name), 0, outputs)
            if not outputs and name not in self._unchanged:
                self._unchanged[name] = self._shares(name, matrix, [])
            by_token, picks = self._shares(name, matrix, outputs) if outputs else self._unchanged[name]
            errors = errors_of(changed(matrix[picks], 1, inputs), number)
            energies = matrix[picks].square().sum(1).clamp_min(_TINY)
            parts = (x @ errors.T).square_() * by_token.unsqueeze(1) / (len(picks) * energies)
            cost.by_row.append(parts.sum(0).cpu().double())
            total = parts.sum(1)
            if (rounded := self._rounded_input(name, x)) is not None:
                if name not in self._at_inputs:
                    self._at_inputs[name] = gradients @ self.matrix(name)
                total += (changed(self._at_inputs[name], 1, inputs) * (rounded - x)).square_().sum(1)
            cost.by_token.append(total.cpu().double())
        return cost

    def _shares(self, name: str, matrix: Tensor, steps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return what each token makes of a relative error in all rows, and rows that come as often as they matter.

        Only that part of a gradient counts which the later rows can't make up for.
        """
        hessian, gradients = self.hessians[name], changed(self.held[name].gradients, 1, steps, opposite=True).T
        moments = None if hessian.outputs is None else changed_moments(hessian.outputs, steps)
        if (outputs := output_factors(Hessian(None, moments, hessian.rows))) is not None:
            left = outputs.whiten(gradients.unflatten(0, outputs.order.shape))
            left *= (outputs.costs.unsqueeze(2) * outputs.unit).sqrt()
            gradients = left.take_along_dim(outputs.order.argsort().unsqueeze(2), 1).flatten(0, 1)
        shares = gradients.square() * matrix.square().sum(1, keepdim=True)
        sums = shares.sum(1).cpu().double().cumsum(0)
        marks = (torch.arange(SAMPLED_ROWS, device="cpu") + 0.5) / SAMPLED_ROWS * sums[-1]
        return shares.sum(0), torch.searchsorted(sums, marks).clamp_max(len(sums) - 1).to(matrix.device)

    def _rounded_input(self, name: str, x: Tensor) -> Tensor | None:
        """llama.cpp rounds an input to 8 bits, with a scale for each of the weight's super-blocks."""
        quantizer = self.weights.quantizers[name]
        if name in self.weights.input_quantizers:
            return self.weights.input_quantizers[name](x)
        if quantizer.format.type not in GGML_TYPES or name == self.weights.embedding:
            return None
        blocks = x.unflatten(1, (-1, quantizer.blocks.span))
        steps = blocks.abs().amax(2, keepdim=True).clamp_min(_TINY) / 127
        return ((blocks / steps).round_() * steps).flatten(1)


def input_axes(walker: Walker) -> dict[str, int]:
    """Return the axis of each quantized weight along which its blocks lie."""
    return {site.weight: 1 - output_axis(site.kind) for site in walker.engine.plan.sites() if any(site.weights)}


def steps_of(change: Change, name: str, input_axis: int, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Return how a change affects a weight's inputs, and how its outputs."""
    own = [step for step in change if step.name == name]
    inputs, outputs = ([s.how.to(device) for s in own if s.axis == axis] for axis in (input_axis, 1 - input_axis))
    return inputs, outputs


def changed_moments(moments: Tensor, steps: Sequence[Tensor]) -> Tensor:
    """Return, as a copy, the blocks ``[count, side, side]`` of a Hessian whose weight has taken these steps."""
    if not steps:
        return moments.clone()
    shape, moments = moments.shape, changed(moments.flatten(0, 1), 0, steps, opposite=True)
    moments = moments.view(shape).mT.contiguous().flatten(0, 1)
    return changed(moments, 0, steps, opposite=True).view(shape)


def _capped(gradients: Tensor) -> Tensor:
    """Shorten the longest rows, which would decide alone, and keep the sum of all squares."""
    squares = gradients.square().sum(1)
    most = squares.sort(descending=True).values[int(squares.count_nonzero()) // _CAPPED_SHARE]
    capped = squares.clamp_max(most)
    factors = capped / squares.clamp_min(_TINY) * squares.sum() / capped.sum().clamp_min(_TINY)
    return gradients * factors.sqrt().unsqueeze(1)
