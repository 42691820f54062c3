"""Weights as codes under a clipping threshold, and the correction that keeps their mean and spread."""

import torch
from torch import Tensor

from qatkit import kernels

_TINY = 1e-8


def to_codes(weight: Tensor, threshold: Tensor, top: int, *, full_range: bool = False) -> Tensor:
    """Return ``weight`` in steps of ``threshold / top``, which broadcasts to it.

    The result is clipped to ±top and not rounded. With ``full_range`` it is rounded, and may reach ``-top - 1``.
    """
    threshold = torch.where(threshold == 0, _TINY, threshold)
    if full_range:
        return torch.round(weight / threshold * top).clamp(-top - 1, top)
    return weight.clamp(-threshold, threshold) / threshold * top


def corrected(weight: Tensor, codes: Tensor, threshold: Tensor, top: int) -> Tensor:
    """Return unrounded codes whose values have the mean and the deviation of ``weight``, for each threshold."""
    values = kernels.divide(codes * threshold, top)
    shape = [1] * (weight.dim() - threshold.dim()) + list(threshold.shape)
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    wanted, found = (tensor.std(axes, correction=0, keepdim=True) for tensor in (weight, values))
    gain = torch.where(found == 0, 1.0, wanted / (found + _TINY))
    return to_codes(gain * (values + (weight - values).mean(axes, keepdim=True)), threshold, top)
