"""The table of formulas that give a factor for each channel. A layer's input is divided by it, its weight multiplied.

To add a formula, add a row to ``CANDIDATES``. The search keeps its factors wherever they give the least error.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qatkit.tuning.smoothing.statistics import ChannelSizes

_LIMIT = 256.0
_RMS_RATIO_LIMIT = 32.0  # Closer, since no search checks these factors.
_INPUT_FLOOR = 16.0  # An input channel counts as at most this far below the median: on other data it may be larger.

Formula = Callable[[ChannelSizes], Tensor | None]
"""Returns the factors, or None where it does not apply."""


def _smoothquant(sizes: ChannelSizes, strength: float) -> Tensor:
    """Move the outliers of the input into the weights (Xiao et al., 2023)."""
    inputs, weights = _centered(sizes.input_peak, _INPUT_FLOOR), _centered(sizes.weight_peak, _LIMIT)
    return _limited(strength * inputs - (1 - strength) * weights)


def _awq(sizes: ChannelSizes, strength: float, weight_strength: float = 0.0) -> Tensor:
    """Give finer steps to the weights that meet large inputs (Lin et al., 2023)."""
    inputs, weights = _centered(sizes.input_rms, _INPUT_FLOOR), _centered(sizes.weight_peak, _LIMIT)
    return _limited(strength * inputs - weight_strength * weights)


def _cross_layer(sizes: ChannelSizes) -> Tensor | None:
    """Give a channel the same range in the weight that makes it and in those that read it (Nagel et al., 2019)."""
    if sizes.producer_peak is None:
        return None
    return _limited((_centered(sizes.producer_peak, _LIMIT) - _centered(sizes.weight_peak, _LIMIT)) / 2)


def rms_ratio(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return √(RMS of the input / RMS of the weights), as in QuIP (Chee et al., 2023), given sums of squares.

    An outlier channel sets the scale of its whole token, and an error in its weights costs the most. Both call for it.
    """
    return _of_energies(inputs, weights, 1 / 4, _LIMIT**2)


def mild_rms_ratio(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return about the root of ``rms_ratio``, for a layer whose input is in float or has a scale for each block.

    GPTQ already spares the weights of an outlier channel, so the whole factor would only coarsen their neighbours. A
    channel that is quiet on this text keeps its precision, since other text may need it.
    """
    return _of_energies(inputs, weights, 1 / 8, 1)


def _of_energies(inputs: Tensor, weights: Tensor, strength: float, floor: float) -> Tensor:
    inputs, weights = _centered(inputs.cpu(), floor), _centered(weights.cpu(), _LIMIT**2)
    return (strength * (inputs - weights)).exp2().clamp(1 / _RMS_RATIO_LIMIT, _RMS_RATIO_LIMIT)


CANDIDATES: tuple[Formula, ...] = (
    *(functools.partial(_smoothquant, strength=strength) for strength in (0.25, 0.5, 0.75, 1.0)),
    *(functools.partial(_awq, strength=strength) for strength in (0.25, 0.5)),
    functools.partial(_awq, strength=0.25, weight_strength=0.5),
    _cross_layer,
)


def _centered(sizes: Tensor, floor: float) -> Tensor:
    """Return log2(sizes / their median), no lower than 1 / ``floor`` gives, and 0 for dead sizes."""
    alive = (sizes > 0) & sizes.isfinite()
    if not alive.any():
        return torch.zeros_like(sizes)
    return torch.where(alive, (sizes / sizes[alive].median()).clamp_min(1 / floor).log2(), 0)


def _limited(logarithms: Tensor) -> Tensor:
    return logarithms.exp2().clamp(1 / _LIMIT, _LIMIT)
