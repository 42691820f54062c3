"""Granularity: which elements of a tensor share a scale, and how the scales broadcast against the tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.kernels import Codes, Grid
from qatkit.kernels.rows import pair_rows, pair_sums


class Groups(NamedTuple):
    """Which elements share a scale: all of them, each slice along ``axis``, or each ``block`` along ``axis``.

    Scales are stored as ONNX stores them: a scalar, a vector, or the tensor's shape with ``axis`` counting blocks.
    """

    axis: int | None = None
    block: int | None = None

    @property
    def in_rows(self) -> bool:
        """Whether the elements of a matrix that share a scale lie along a row."""
        return self.axis == (self.block is not None)

    def as_rows(self, x: Tensor, rank: int | None = None) -> Tensor:
        """Return a weight as a matrix in which the elements that share a scale lie along a row.

        The matrices of a stack of experts come one below another. Axes of ``x`` beyond its first ``rank`` stay.
        """
        last = (rank or x.dim()) - 1
        return x.movedim(self._along_rows, last).flatten(0, last - 1)

    def take_rows(self, x: Tensor, some: Tensor | slice) -> Tensor:
        """Return ``as_rows(x)[some]``, without the copy of all rows that a stack of transposed matrices would take."""
        if x.dim() != 3 or self._along_rows == 2:
            return self.as_rows(x)[some]
        stack = x.movedim(self._along_rows, 2)
        rows = torch.arange(stack.shape[:2].numel(), device=x.device)[some]
        return stack[rows // stack.shape[1], rows % stack.shape[1]]

    def matrix_shape(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the shape that ``as_rows`` gives a weight of ``size``."""
        return math.prod(size) // size[self._along_rows], size[self._along_rows]

    def of_matrix(self) -> "Groups":
        """Return the groups of what ``as_rows`` gives."""
        return Groups(int(self.block is not None), self.block)

    def from_rows(self, rows: Tensor, size: tuple[int, ...]) -> Tensor:
        """Undo ``as_rows`` for a weight of ``size``, or for the scales of its blocks."""
        others = [length for axis, length in enumerate(size) if axis != self._along_rows]
        return rows.unflatten(0, others).movedim(len(others), self._along_rows)

    @property
    def _along_rows(self) -> int:
        assert self.axis is not None
        return 1 - self.axis if self.block is None else self.axis

    def shape(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the scales of a tensor of ``size``."""
        if self.axis is None:
            return ()
        if self.block is None:
            return (size[self.axis],)
        return (*size[: self.axis], -(-size[self.axis] // self.block), *size[self.axis + 1 :])

    def expand(self, scales: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return ``scales`` in a shape that broadcasts to ``size``."""
        if self.axis is None:
            return scales
        if self.block is None:
            return scales.reshape(-1, *[1] * (len(size) - self.axis - 1))
        return scales.repeat_interleave(self.block, self.axis).narrow(self.axis, 0, size[self.axis])

    def min_max(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest finite value of each group."""
        if self.axis is None:
            return kernels.min_max(x)
        shape = self.shape(x.shape)
        if self.block is None:
            low, high = kernels.min_max(x, (*shape, *[1] * (x.dim() - self.axis - 1)))
        else:
            # Repeating the last element fills a short last block without changing its extremes.
            missing = -x.shape[self.axis] % self.block
            if missing:
                x = torch.cat([x, *[x.narrow(self.axis, -1, 1)] * missing], self.axis)
            blocks = x.unflatten(self.axis, (shape[self.axis], self.block))
            low, high = kernels.min_max(blocks, (*shape[: self.axis + 1], 1, *shape[self.axis + 1 :]))
        return low.reshape(shape), high.reshape(shape)

    def sum(self, x: Tensor) -> Tensor:
        """Return the sum of each group."""
        axis, block = self
        if axis is None:
            return x.sum()
        if block is None:
            return x.movedim(axis, 0).reshape(x.shape[axis], -1).sum(1)
        padded = torch.nn.functional.pad(x.movedim(axis, -1), (0, -x.shape[axis] % block))
        return padded.unflatten(-1, (-1, block)).sum(-1).movedim(-1, axis)

    def fake_quantize(self, x: Tensor, grid: Grid, codes: Codes | None = None, **options: Any) -> Tensor:
        """Put ``x`` on a grid whose tensors have the stored shape. The options are the kernel's."""
        axis, block = self
        if axis is not None and block is not None and x.shape[axis] % block == 0:
            blocks = x.unflatten(axis, (x.shape[axis] // block, block))
            grid = grid.map(lambda scales: scales.unsqueeze(axis + 1))
            return kernels.fake_quantize(blocks, grid, codes=codes, **options).flatten(axis, axis + 1)
        if axis is not None:
            grid = grid.map(lambda scales: self.expand(scales, x.shape))
        # Short blocks have a scale per element now, which would outweigh what codes save.
        return kernels.fake_quantize(x, grid, codes=codes if block is None else None, **options)

    def codes(self, x: Tensor, grid: Grid) -> Tensor:
        """Return the codes of ``x`` with the zero point taken off, as floats."""
        return self.fake_quantize(kernels.widen(x.detach()), grid._replace(step=torch.ones_like(grid.scale))).detach()


class Pairs(Groups):
    """A scale for each output channel, whose extremes include the sums of the weights that a kernel pairs.

    Without VNNI, x86 adds the products of two neighbouring weights in 16 bits. On such a grid two codes add up to at
    most 128, and 128 × 255 still fits.
    """

    __slots__ = ()

    def min_max(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = Groups.min_max(self, x)
        if not (sums := pair_sums(x.detach().movedim(self.axis or 0, 0))).numel():
            return low, high
        least, most = kernels.min_max(sums, (len(sums), 1))
        return torch.minimum(low, least[:, 0]), torch.maximum(high, most[:, 0])

    def room(self, x: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each weight may fall and rise, whatever the others do, until a sum reaches ``peak`` in size.

        A pair that has reached it gets no room, so that the scale stays.
        """
        turned = x.movedim(self.axis or 0, 0)
        (rows, step), sums, peak = pair_rows(turned), pair_sums(turned), peak.reshape(-1, 1)
        found = []
        for spare in (peak + sums, peak - sums):
            room, half = rows.new_full(rows.shape, math.inf), spare.masked_fill(sums.abs() >= peak, 0) / 2
            for members in (room[:, :-1:step], room[:, 1::step]):
                members.clamp_(max=half)
            found.append(room.view(turned.movedim(1, -1).shape).movedim(-1, 1).movedim(0, self.axis or 0))
        return found[0], found[1]


class Tokens(Groups):
    """A scale for each row along the last axis. Such scales are never stored, so they keep a shape that broadcasts."""

    __slots__ = ()

    def min_max(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.min_max(x, (*x.shape[:-1], 1))
