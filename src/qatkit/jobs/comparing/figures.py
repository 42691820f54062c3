"""From each token's values to figures with standard errors. Values come as a matrix, with a row for each of the text.

The tokens of a row share a subject, and so err together. An error therefore follows from how whole rows differ.
"""

import math
from typing import NamedTuple

import numpy as np

_FEWEST_UNITS = 8  # Fewer rows are cut into stretches, since the spread of two or three means says little.
_RESAMPLES = 200
_PERCENTILE = 99


class Figure(NamedTuple):
    """A value, and its standard error."""

    value: float
    error: float


class Scores(NamedTuple):
    """One file on one text.

    Attributes:
        divergence: the mean of KL(float ‖ file) over the tokens, and ``divergence_99`` its 99th percentile.
        agreement: the share of the places at which its top token is the float model's.
        ratio: its divergence over the first file's. The error is of the pair, and so leaves out what the text adds.
    """

    divergence: Figure
    divergence_99: Figure
    agreement: Figure
    perplexity: Figure
    ratio: Figure


@np.errstate(all="ignore")  # A broken file gives NaN.
def scores(divergences: np.ndarray, agreements: np.ndarray, losses: np.ndarray, first: np.ndarray) -> Scores:
    """``first`` has the first file's divergences."""
    relative = divergences.mean() / first.mean()
    ratio = Figure(float(relative), mean((divergences - relative * first) / first.mean()).error)
    return Scores(mean(divergences), percentile(divergences), mean(agreements), perplexity(losses), ratio)


def mean(values: np.ndarray) -> Figure:
    means = [unit.mean() for unit in _units(values)]
    return Figure(float(values.mean()), float(np.std(means, ddof=1) / math.sqrt(len(means))))


def perplexity(losses: np.ndarray) -> Figure:
    loss = mean(losses)
    return Figure(value := float(np.exp(loss.value)), value * loss.error)


def percentile(values: np.ndarray) -> Figure:
    """The error is that of a bootstrap."""
    units = _units(values)
    draws = np.random.default_rng(0).integers(len(units), size=(_RESAMPLES, len(units)))
    found = [np.percentile(np.concatenate([units[index] for index in drawn]), _PERCENTILE) for drawn in draws]
    return Figure(float(np.percentile(values, _PERCENTILE)), float(np.std(found, ddof=1)))


def _units(values: np.ndarray) -> list[np.ndarray]:
    stretches = min(math.ceil(_FEWEST_UNITS / len(values)), values.shape[1])
    return [unit for row in values for unit in np.array_split(row, stretches)]
