"""How far apart two sets of outputs are. Verification, quality and scoring all use these measures."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**20  # The logits of a long text would otherwise be in memory several times over.
_MASKED = 1e30  # A mask's -1e38 in an output must not drown the errors beside it.


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two sums of squares in dB. It is +inf without noise, and -inf if the ratio is no number."""
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf


def snr(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """Return the signal-to-noise ratio in dB of the worst of ``found``. Equal infinities and NaNs are no noise."""
    worst = math.inf
    for want, got in zip(expected, found, strict=True):
        if want.shape != got.shape:
            return -math.inf
        signal = noise = 0.0
        for pair in zip(*(y.flatten().split(_VALUES_AT_ONCE) for y in (want, got)), strict=True):
            powers = _powers(*(y.double() for y in pair))
            signal, noise = signal + powers[0], noise + powers[1]
        worst = min(worst, decibels(signal, noise))
    return worst


def _powers(a: Tensor, b: Tensor) -> tuple[float, float]:
    """Return the sums of the squares of ``a`` and of its difference from ``b``."""
    error = a - b
    signal, noise = a.dot(a).item(), error.dot(error).item()
    if signal < _MASKED**2 and math.isfinite(noise):
        return signal, noise
    same = (a == b) | (a.isnan() & b.isnan())
    a, error = torch.where(same & ~(a.abs() < _MASKED), 0.0, a), torch.where(same, 0.0, error)
    return a.dot(a).item(), error.dot(error).item()


def same_predictions(expected: Tensor, found: Tensor) -> Tensor | None:
    """Return whether each prediction is the same: an integer, or the greatest of several scores. None without any."""
    if expected.shape != found.shape or not expected.numel():
        return None
    if not expected.is_floating_point():
        return expected == found
    axis = 1 if expected.dim() > 3 else -1
    return expected.argmax(axis) == found.argmax(axis) if expected.dim() and expected.shape[axis] > 1 else None


def agreement(expected: Tensor, found: Tensor) -> float | None:
    """Return the share of the predictions that are the same, or None if these outputs are no predictions."""
    same = same_predictions(expected, found)
    return None if same is None else float(same.float().mean())


@torch.no_grad()
def kl_divergence(expected: Tensor, found: Tensor) -> Tensor:
    """Return KL(p ‖ q) for each row of logits, where p is the softmax of ``expected`` and q that of ``found``.

    With d = log q − log p, it is summed as p (exp(d) − 1 − d). No such term is negative, so a divergence far below
    the precision of float32 does not get lost in rounding. A token that both have masked with -inf adds nothing.
    """
    width, sums = expected.shape[-1], []
    pieces = (logits.reshape(-1, width).split(max(_VALUES_AT_ONCE // width, 1)) for logits in (expected, found))
    for want, got in zip(*pieces, strict=True):
        log_p, log_q = want.float().log_softmax(-1), got.float().log_softmax(-1)
        p, q, d = log_p.exp(), log_q.exp(), log_q - log_p
        terms = torch.where(d < 1, p * (d.expm1() - d), q - p * (1 + d))  # The second form can't overflow.
        sums.append(torch.where(p == 0, q, terms).sum(-1))
    return torch.cat(sums).view(expected.shape[:-1])
