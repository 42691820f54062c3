"""GPTQ: round the weights of one input after another, and let those still to come make up for the error."""

import torch
from torch import Tensor

from qatkit.quantizers.rounding import Choice

_BLOCK = 128
_DAMPING = 0.06


def _inverse_factor(gram: Tensor) -> Tensor:
    """Return the upper triangular U with UᵀU = gram⁻¹."""
    upper = torch.linalg.cholesky(gram.flip(1, 2)).flip(1, 2)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(upper, identity.expand_as(gram), upper=True)


def compensated_rounding(choice: Choice, rows: Tensor) -> Tensor:
    """Return the codes. The inputs with the most energy go first, while the most weights are left to make up."""
    inputs = rows.shape[2]
    rows = rows / rows.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    order = rows.square().sum((0, 1)).argsort(descending=True)
    rows = rows[:, :, order]
    gram = rows.mT @ rows
    energy = gram.diagonal(dim1=1, dim2=2)
    # The fewer rows there are for each input, the less their correlations say about other data.
    shrinkage = _DAMPING * (1 + 4 * inputs / rows.shape[1])
    energy += shrinkage * energy.median(1, keepdim=True).values + 1e-3 * energy + 1e-6
    factor = _inverse_factor(gram)
    position, step, lowest, highest = (part.mT[:, order].contiguous() for part in choice)
    weights, codes = position * step, position
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        errors = torch.empty_like(weights[:, start:stop])
        for i in range(start, stop):
            weight = weights[:, i] - (factor[:, None, start:i, i] @ errors[:, : i - start])[:, 0]
            codes[:, i] = (weight / step[:, i]).round().clamp(lowest[:, i], highest[:, i])
            errors[:, i - start] = (weight - codes[:, i] * step[:, i]) / factor[:, i, i, None]
        weights[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return codes[:, order.argsort()].mT
