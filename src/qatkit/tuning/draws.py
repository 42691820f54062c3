"""Random draws that come from a generator on the CPU, and so are the same on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SPAN = 256


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """Sample a column for each row, far faster than ``multinomial``.

    It picks a span of columns and then one in it, so that few numbers leave the device.
    """
    width, device = probabilities.shape[1], probabilities.device
    whole = width // _SPAN * _SPAN
    sums = probabilities[:, :whole].unflatten(1, (-1, _SPAN)).sum(2), probabilities[:, whole:].sum(1, keepdim=True)
    columns = _pick(torch.cat(sums, 1), random).unsqueeze(1) * _SPAN + torch.arange(_SPAN, device=device)
    within = probabilities.gather(1, columns.clamp_max(width - 1)) * (columns < width)
    return (columns[:, 0] + _pick(within, random)).clamp_max(width - 1)


def _pick(shares: Tensor, random: torch.Generator) -> Tensor:
    sums = shares.cpu().cumsum(1)  # CUDA has no deterministic cumsum.
    picks = (1 - torch.rand(len(sums), 1, generator=random, device="cpu")) * sums[:, -1:]
    return torch.searchsorted(sums, picks).clamp_max(sums.shape[1] - 1)[:, 0].to(shares.device)


def random_signs(shape: Sequence[int], random: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=random, dtype=torch.int8, device="cpu").mul_(2).sub_(1)


def fisher_noise(shares: Tensor, signs: Tensor) -> Tensor:
    """Return rows whose second moment is diag(p) − ppᵀ. They vary far less in size than those of sampled classes."""
    noise = shares.sqrt().mul_(signs)
    return noise.addcmul_(shares, noise.sum(1, keepdim=True), value=-1)
