"""GPTQ: round the weights of one input after another, and let those still to come make up for the error."""

import torch
from torch import Tensor

from qatkit.quantizers.rounding import Choice, Rows

_BLOCK = 128
_DAMPING = 0.06


def _inverse_factor(gram: Tensor) -> Tensor:
    """Return the upper triangular U with UᵀU = gram⁻¹."""
    upper = torch.linalg.cholesky(gram.flip(1, 2)).flip(1, 2)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(upper, identity.expand_as(gram), upper=True)


def _moments(rows: Rows, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return XᵀX for the quantized rows X, and for each half of them XᵀE, with E the output errors that they cause."""
    groups, _, inputs = rows.exact.shape
    unit = torch.linalg.vector_norm(rows.quantized, torch.inf, (1, 2), keepdim=True).clamp_min(1e-30)
    gram, pulls = weights.new_zeros(groups, inputs, inputs), weights.new_zeros(2, *weights.mT.shape)
    for part, (ours, exact) in enumerate(zip(*(side.tensor_split(4, 1) for side in rows), strict=True)):
        ours, noise = ours / unit, (exact - ours) / unit
        gram.baddbmm_(ours.mT, ours)
        pulls[part // 2] += (
            ours.mT @ (noise @ weights.mT) if weights.shape[1] < inputs else ours.mT @ noise @ weights.mT
        )
    return gram, pulls


def _undoing(factor: Tensor, pulls: Tensor) -> Tensor:
    """Return the change of weights that best undoes the errors which are in the inputs already.

    Most of those errors are noise that a regression would merely memorize, so the change is shrunk to the share on
    which the two halves of the data agree.
    """
    first, second = (factor @ pull for pull in pulls)
    shared = 4 * (first * second).sum() / (first + second).square().sum().clamp_min(1e-30)
    return factor.mT @ (first + second) * shared.clamp(0, 1)


def compensated_rounding(choice: Choice, rows: Rows) -> Tensor:
    """Return the codes. The inputs with the most energy go first, while the most weights are left to make up."""
    count, inputs = rows.exact.shape[1:]
    gram, pulls = _moments(rows, choice.position * choice.step)
    order = gram.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
    gram = gram[:, order][:, :, order]
    energy = gram.diagonal(dim1=1, dim2=2)
    # The fewer rows there are for each input, the less their correlations say about other data.
    shrinkage = _DAMPING * (1 + 4 * inputs / count)
    energy += shrinkage * energy.median(1, keepdim=True).values + 1e-3 * energy + 1e-6
    factor = _inverse_factor(gram)
    position, step, lowest, highest = (part.mT[:, order].contiguous() for part in choice)
    weights, codes = position * step + _undoing(factor, pulls[:, :, order]), position
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        errors = torch.empty_like(weights[:, start:stop])
        for i in range(start, stop):
            weight = weights[:, i] - (factor[:, None, start:i, i] @ errors[:, : i - start])[:, 0]
            codes[:, i] = (weight / step[:, i]).round().clamp(lowest[:, i], highest[:, i])
            errors[:, i - start] = (weight - codes[:, i] * step[:, i]) / factor[:, i, i, None]
        weights[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return codes[:, order.argsort()].mT
