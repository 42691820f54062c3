"""The arithmetic of a folded batch norm and of an int32 bias, shared by training and deployment."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.plan import Fold, Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.frames import lookup
from qatkit.support.sharding import whole

BIAS_LIMIT = 2.0**30
"""The largest code of a bias. It leaves half of an int32 accumulator for the products."""


class Affine(NamedTuple):
    """A batch norm in eval mode, as ``y = gain * x + offset`` per channel."""

    gain: Tensor
    offset: Tensor


def _eps(root: nn.Module, fold: Fold) -> float:
    return getattr(lookup(root, fold.module), fold.eps_name, fold.eps) if fold.eps_name else fold.eps


@torch.no_grad()
def affine_of(root: nn.Module, fold: Fold) -> Affine:
    gain = torch.rsqrt(lookup(root, fold.variance).float() + _eps(root, fold))
    if fold.gamma is not None:
        gain = gain * whole(lookup(root, fold.gamma)).float()
    offset = -gain * lookup(root, fold.mean).float()
    return Affine(gain, offset if fold.beta is None else offset + whole(lookup(root, fold.beta)).float())


@torch.no_grad()
def affine_of_many(root: nn.Module, folds: list[Any], before: int) -> Affine:
    """Return the concatenated affines of several batch norms, after ``before`` channels that are left unchanged."""

    def joined(field: str, default: float = 0.0) -> Tensor:
        paths = [(getattr(fold, field), fold.mean) for fold in folds]
        return torch.cat(
            [lookup(root, path) if path else torch.full_like(lookup(root, mean), default) for path, mean in paths]
        ).float()

    if len(every_eps := {_eps(root, fold) for fold in folds}) == 1:
        variance = joined("variance") + every_eps.pop()
    else:
        variance = torch.cat([lookup(root, fold.variance).float() + _eps(root, fold) for fold in folds])
    gain = torch.rsqrt(variance) * joined("gamma", 1.0)
    offset = -gain * joined("mean") + joined("beta")
    return Affine(F.pad(gain, (before, 0), value=1.0), F.pad(offset, (before, 0))) if before else Affine(gain, offset)


def as_quantized(root: nn.Module, site: Site, quantizer: Quantizer, weight: Tensor) -> Tensor:
    """Return the tensor that a weight's quantizer sees: times the batch norm's gain, unless the scales absorb that."""
    if site.fold is None or quantizer.commutes_with_fold:
        return weight
    return weight * per_channel(affine_of(root, site.fold).gain, weight, site.axis)


def folded_bias(bias: Tensor | None, affine: Affine | None) -> Tensor | None:
    if affine is None:
        return None if bias is None else bias.detach().float()
    return affine.offset if bias is None else affine.offset + affine.gain * bias.detach().float()


def round_bias(bias: Tensor, step: Tensor) -> Tensor:
    """Round a bias to multiples of ``step``.

    A value that would overflow int32 is returned as it is. Deployment coarsens its step only as far as it must, and
    float32 can't tell the difference then.
    """
    codes = torch.round(bias / step)
    return torch.where(codes.abs() <= BIAS_LIMIT, codes * step, bias)


def per_channel(values: Tensor, weight: Tensor, axis: int) -> Tensor:
    return values.reshape(-1, *[1] * (weight.dim() - axis - 1))


def without_zeros(gain: Tensor) -> Tensor:
    return torch.where(gain == 0, 1.0, gain)
