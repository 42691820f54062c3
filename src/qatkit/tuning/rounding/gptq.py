"""GPTQ: round the weights of one input after another, and let those still to come make up for the error.

That takes a matrix of inputs by inputs. So a very wide layer is rounded span by span, and each span makes up for what
the earlier ones left.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from qatkit.tuning.rounding.problem import Choice, Rounding, Rows, span_of

_BLOCK = 128
_DAMPING = 0.06


def compensated_rounding(rows: Rows) -> Rounding:
    # The outputs may come in several chunks, for which the moments are the same.
    moments = functools.lru_cache(1)(lambda start, stop: _Moments(Rows(*(side[..., start:stop] for side in rows))))

    def codes(choice: Choice) -> Tensor:
        outputs, inputs = choice.position.shape[1:]
        span = span_of(outputs, inputs)
        if span == inputs:
            return _codes(choice, moments(0, inputs), None)
        found, left = [], choice.position.new_zeros(*rows.exact.shape[:2], outputs)
        for start in range(0, inputs, span):
            part, own = Choice(*(field[..., start : start + span] for field in choice)), moments(start, start + span)
            found.append(_codes(part, own, left))
            left -= own.rows.errors(found[-1] * part.step, part.position * part.step, slice(None))
        return torch.cat(found, 2)

    return codes


class _Moments:
    """What the rounding needs to know of the quantized rows X.

    Attributes:
        order: the inputs with the most energy go first, while the most weights are left to make up.
        factor: the upper triangular U with UᵀU = (XᵀX)⁻¹, in that order.
    """

    def __init__(self, rows: Rows) -> None:
        groups, count, inputs = rows.exact.shape
        self.rows = rows
        self._unit = torch.linalg.vector_norm(rows.quantized, torch.inf, (1, 2), keepdim=True).clamp_min(1e-30)
        gram = rows.exact.new_zeros(groups, inputs, inputs)
        for part in rows.quantized.tensor_split(4, 1):
            part = part / self._unit
            gram.baddbmm_(part.mT, part)
        self.order = gram.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
        # Backwards, which turns Cholesky's lower triangle into the upper one.
        gram = gram[:, self.order.flip(0)]
        gram = gram[:, :, self.order.flip(0)]
        energy = gram.diagonal(dim1=1, dim2=2)
        median = energy.sort(1).values[:, (inputs - 1) // 2, None]  # CUDA has no deterministic median along an axis.
        # The fewer rows there are for each input, the less their correlations say about other data.
        energy += _DAMPING * (1 + 4 * inputs / count) * median + 1e-3 * energy + 1e-6
        gram = torch.linalg.cholesky(gram)
        gram = gram.flip(1, 2)
        identity = torch.eye(inputs, dtype=gram.dtype, device=gram.device)
        self.factor = torch.linalg.solve_triangular(gram, identity.expand_as(gram), upper=True)

    def _quarters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield X and its errors E, a quarter of the rows at a time."""
        for ours, exact in zip(*(side.tensor_split(4, 1) for side in self.rows), strict=True):
            yield ours / self._unit, (exact - ours).div_(self._unit)

    @functools.cached_property
    def _crosses(self) -> list[Tensor]:
        return [ours.mT @ noise for ours, noise in self._quarters()]

    def undoing(self, weights: Tensor, left: Tensor | None) -> Tensor:
        """Return the change of weights that best undoes the errors in the inputs, and those ``left`` in the outputs.

        Most of those errors are noise that a regression would merely memorize, so the change is shrunk to the share on
        which the two halves of the data agree.
        """
        pulls = weights.new_zeros(2, *weights.mT.shape)
        if left is None and weights.shape[1] >= weights.shape[2]:
            for quarter, cross in enumerate(self._crosses):
                pulls[quarter // 2] += cross @ weights.mT
        else:
            for quarter, (ours, noise) in enumerate(self._quarters()):
                errors = noise @ weights.mT
                errors += 0 if left is None else left.tensor_split(4, 1)[quarter] / self._unit
                pulls[quarter // 2] += ours.mT @ errors
        first, second = (self.factor @ pull[:, self.order] for pull in pulls)
        shared = 4 * (first * second).sum() / first.add_(second).square().sum().clamp_min(1e-30)
        return (self.factor.mT @ first).mul_(shared.clamp(0, 1))


def _codes(choice: Choice, moments: _Moments, left: Tensor | None) -> Tensor:
    order, factor, inputs = moments.order, moments.factor, len(moments.order)
    weights = moments.undoing(choice.position * choice.step, left)
    codes, step, lowest, highest = (part.mT[:, order].contiguous() for part in choice)
    weights += codes * step
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        errors = torch.empty_like(weights[:, start:stop])
        for i in range(start, stop):
            weight = weights[:, i] - (factor[:, None, start:i, i] @ errors[:, : i - start])[:, 0]
            codes[:, i] = (weight / step[:, i]).round().clamp(lowest[:, i], highest[:, i])
            errors[:, i - start] = (weight - codes[:, i] * step[:, i]) / factor[:, i, i, None]
        weights[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return codes[:, order.argsort()].mT
