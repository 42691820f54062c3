"""Many weights as one list of rows, each with a symmetric scale of its own, so that one kernel can round them all."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from qatkit.kernels.layout import find_layout

FIELDS = 5  # Of a row: where it starts in its weight and in the result, its length, its least code and its greatest.
SMALLEST_SCALE = 2.0**-60
"""The scale of a tensor of zeros. The product of two such scales, which a bias uses, is still a normal float32."""
LARGEST_BOUND = 2.0**126  # Leaves room for the half step by which a grid can overhang its range.
_ALIGNED = 64  # Elements. Libraries pick slower kernels for a weight that starts between two cache lines.


def has_rows(weight: Tensor) -> bool:
    """Whether each slice along the first axis is one stretch of memory."""
    is_dense = weight.numel() > 0 and find_layout(weight.shape, weight.stride(), ()) is not None
    return is_dense and (len(weight) == 1 or weight.stride(0) * len(weight) == weight.numel())


def _place(weight: Tensor) -> tuple[object, ...]:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


class Rows:
    """Where the rows of some weights of one type and device lie. A kernel trusts it, so ask ``holds`` first.

    Attributes:
        table: ``FIELDS`` for each row, on the device. A source is counted in elements from the first weight's start.
        views: each weight's shape, strides and offset in a flat result of ``size`` elements.
        counts: how many rows each has.
    """

    def __init__(self, weights: Sequence[Tensor], limits: Sequence[tuple[int, int]]) -> None:
        self.weights, self.places, self.counts = list(weights), list(map(_place, weights)), list(map(len, weights))
        *starts, self.size = itertools.accumulate((-(-w.numel() // _ALIGNED) * _ALIGNED for w in weights), initial=0)
        self.views = [(w.shape, w.stride(), start) for w, start in zip(weights, starts, strict=True)]
        first, parts = weights[0], []
        for weight, start, (low, high) in zip(weights, starts, limits, strict=True):
            source, length = (weight.data_ptr() - first.data_ptr()) // first.itemsize, weight.numel() // len(weight)
            # Made on the device, since a copy from the host would wait for it.
            offsets = torch.arange(len(weight), device=first.device) * length
            parts.append(torch.stack([offsets + source, offsets + start, *(torch.full_like(offsets, n) for n in (length, low, high))], 1))
        self.table = torch.cat(parts)

    def holds(self) -> bool:
        return list(map(_place, self.weights)) == self.places

    def split(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*view) for view in self.views]
