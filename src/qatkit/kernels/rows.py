"""Many weights as one list of rows, each with a symmetric scale of its own, so that one kernel can round them all."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.dispatch import backend_for
from qatkit.kernels.layout import find_layout
from qatkit.support.torch_internals import bare_apply

FIELDS = 6
"""A row's start in its weight, its start in the result, its length, its least and greatest code, and the distance
between the two weights of a pair. That is negative if any two neighbours are one, and 0 if the scale covers no sums."""
PAIRS_FROM = 4
"""If the input channels are a multiple of this, every kernel pairs the first with the second, the third with the
fourth, and so on. Otherwise a kernel may start at an odd place, and so pair any two neighbours."""
SMALLEST_SCALE = 2.0**-60
"""The scale of a tensor of zeros. The product of two such scales, which a bias uses, is still a normal float32."""
LARGEST_BOUND = 2.0**126  # Leaves room for the half step by which a grid can overhang its range.
ANCHOR_COLUMNS = 7  # See quantizers/anchors.py.
ANCHOR_MARGIN = 1 / 16  # Extremes may grow by this share of a chosen range before the data counts as changed.
_ALIGNED = 64  # Elements. Libraries pick slower kernels for a weight that starts between two cache lines.


def has_rows(weight: Tensor) -> bool:
    """Whether each slice along the first axis is one stretch of memory."""
    is_dense = weight.numel() > 0 and find_layout(weight.shape, weight.stride(), ()) is not None
    return is_dense and (len(weight) == 1 or weight.stride(0) * len(weight) == weight.numel())


def pair_sums(weight: Tensor) -> Tensor:
    """Return, in a row for each output, the sums of the weights whose products an x86 kernel may add in 16 bits."""
    rows, step = pair_rows(weight)
    return rows[:, :-1:step] + rows[:, 1::step]


def pair_rows(weight: Tensor) -> tuple[Tensor, int]:
    """Return the weights in the order in which kernels sum them, and the distance from each pair to the next."""
    return reference.widen(weight).movedim(1, -1).flatten(1), 1 if weight.shape[1] % PAIRS_FROM else 2


def has_pairs_in_rows(weight: Tensor) -> bool:
    """Whether the pairs of a weight that ``has_rows`` follow from the stride of its channels."""
    return weight.shape[1] % PAIRS_FROM == 0 or weight.is_contiguous() or weight.movedim(1, -1).is_contiguous()


def _pair_distance(weight: Tensor) -> int:
    stride = weight.stride(1) if weight.shape[1] > 1 else 1
    return -stride if weight.shape[1] % PAIRS_FROM else stride


def _layout_of(weight: Tensor) -> tuple[object, ...]:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


class RowTable:
    """Where the rows of some weights of one type and device lie. A kernel trusts it, so check ``is_current`` first.

    Attributes:
        table: ``FIELDS`` for each row, on the device. Starts are counted in elements from the first weight's.
        views: each weight's shape, strides and offset in a flat result of ``size`` elements.
        counts: how many rows each has.
    """

    def __init__(
        self, weights: Sequence[Tensor], limits: Sequence[tuple[int, int]], paired: Sequence[bool] = ()
    ) -> None:
        """The scales of the ``paired`` weights cover their ``pair_sums``. Ask ``has_pairs_in_rows`` first."""
        self.weights, self.layouts, self.counts = list(weights), list(map(_layout_of, weights)), list(map(len, weights))
        self.limits, self.paired = list(limits), list(paired) or [False] * len(weights)
        *starts, self.size = itertools.accumulate((-(-w.numel() // _ALIGNED) * _ALIGNED for w in weights), initial=0)
        self.views = [(w.shape, w.stride(), start) for w, start in zip(weights, starts, strict=True)]
        first, parts = weights[0], []
        for weight, start, ends, has_pairs in zip(weights, starts, limits, self.paired, strict=True):
            source, length = (weight.data_ptr() - first.data_ptr()) // first.itemsize, weight.numel() // len(weight)
            # Made on the device, since a copy from the host would wait for it.
            offsets = torch.arange(len(weight), device=first.device) * length
            rest = length, *ends, _pair_distance(weight) if has_pairs else 0
            parts.append(
                torch.stack([offsets + source, offsets + start, *(torch.full_like(offsets, n) for n in rest)], 1)
            )
        self.table = torch.cat(parts)

    def is_current(self) -> bool:
        """Whether every weight still has the address, shape, strides and type that the table was made for."""
        return list(map(_layout_of, self.weights)) == self.layouts

    def split(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*view) for view in self.views]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: RowTable, backend: Any) -> Tensor:
        y = backend.quantize_rows(rows, None)[0]
        return y.set_(y.untyped_storage(), 0, x.shape)  # No view, which the model could not write to.

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return g, None, None


_apply = bare_apply(_StraightThrough)


def round_rows(x: Tensor, qmin: int, qmax: int, paired: bool) -> Tensor | None:
    """Put each row of a matrix on the symmetric grid that covers it. Return None if no fused kernel takes it."""
    if (backend := backend_for(x)) is reference or not x.is_contiguous():
        return None
    rows = copy.copy(_rows_of(x.shape, x.device, qmin, qmax, paired))
    rows.weights = [x]
    return _apply(x, rows, backend)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _rows_of(shape: torch.Size, device: torch.device, qmin: int, qmax: int, paired: bool) -> RowTable:
    rows = RowTable([torch.empty(shape, dtype=torch.uint8, device=device)], [(qmin, qmax)], [paired])
    rows.weights = []
    return rows
