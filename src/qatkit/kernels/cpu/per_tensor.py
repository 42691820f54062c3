"""The loops for dense tensors of one shape on a grid with one scale. Its callers have checked each tensor's size."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.cpu import job, loops
from qatkit.kernels.cpu.memory import POOLED, empty_like
from qatkit.kernels.grid import Grid

_NO_MORE = (0,) * 14  # The spans after the mask, and the numbers.


class PerTensorLoops:
    """``streams`` says whether a result that starts on a cache line is written past the caches."""

    def __init__(
        self, variant: tuple[Any, ...], cut: job.Tiling, x: Tensor, grid: Grid, mask_bytes: int, streams: bool
    ) -> None:
        self.dtype, self.cut, self.size, self.mask_bytes, self.streams = variant[0], cut, x.numel(), mask_bytes, streams
        self.numbers = float(grid.qmin), float(grid.qmax), *(grid.clip or (-math.inf, math.inf))
        self.partials, self.is_small = ctypes.c_float * (3 * cut.items), x.nbytes < POOLED
        self.empty_like: Any = torch.empty_like if self.is_small else empty_like
        self.forward = functools.partial(loops.quantize, *variant)

    def quantize(
        self, x: Tensor, grid: Grid, inplace: bool, seen: Tensor | None, mask: bool, codes: bool, keeps: bool
    ) -> tuple[Any, ...]:
        """Return the values, the mask, the codes and the residuals."""
        y = x if inplace else self.empty_like(x)
        bits = x.new_empty(self.mask_bytes, dtype=torch.uint8) if mask else None
        indices = torch.empty_like(x, dtype=torch.uint8) if codes else None
        residuals = x.new_empty(self.size, dtype=torch.int16) if keeps else None
        self._quantize(x, y, grid, seen, bits, indices, residuals, loops.RESIDUALS if keeps else loops.NOTHING)
        return y, bits, indices, residuals

    def quantize_with_flags(self, x: Tensor, grid: Grid, seen: Tensor | None, flags: Tensor) -> None:
        """Quantize in place, and set the float32 ``flags`` to 1 where a gradient passes and to 0 elsewhere."""
        self._quantize(x, x, grid, seen, None, None, flags, loops.FLAGS)

    def _quantize(
        self, x: Tensor, y: Tensor, grid: Grid, seen: Any, bits: Any, indices: Any, kept: Any, keeps: int
    ) -> None:
        size, zero, partial, address = self.size, grid.zero_point, self.partials(), y.data_ptr()
        fields = (
            x.data_ptr(), size,
            *((0, 0) if kept is None else (kept.data_ptr(), size)),
            address, size,
            *((0, 0) if bits is None else (bits.data_ptr(), self.mask_bytes)),
            *((0, 0) if indices is None else (indices.data_ptr(), size)),
            grid.scale.data_ptr(), 1,
            0 if zero is None else zero.data_ptr(), zero is not None,
            ctypes.addressof(partial), 3 * self.cut.items,
            0 if seen is None else seen.data_ptr(), 3,
            *self.numbers,
        )  # fmt: skip
        loop = self.forward(seen is not None, self.streams and y is not x and address % 64 == 0, keeps)
        job.run_on_addresses(loop, self.cut, size, fields, None if seen is None else loops.combine(True, True))

    def masked(self, g: Tensor, bits: Tensor, overwrite: bool) -> Tensor:
        size, y = self.size, g if overwrite else self.empty_like(g)
        fields = (0, 0, g.data_ptr(), size, y.data_ptr(), size, bits.data_ptr(), self.mask_bytes, *_NO_MORE)
        job.run_on_addresses(
            loops.masked(self.dtype, self.streams and not overwrite and y.data_ptr() % 64 == 0), self.cut, size, fields
        )
        return y

    def from_residuals(
        self, g: Tensor, bits: Tensor, residuals: Tensor, grid: Grid, overwrite: bool
    ) -> tuple[Tensor, Tensor]:
        y, sums = g if overwrite else self.empty_like(g), grid.scale.new_empty(3 + 3 * self.cut.items)
        spans = (residuals, g, y, bits, None, grid.scale, grid.zero_point, sums[3:], sums[:3])
        job.run(loops.from_residuals(self.dtype), self.cut, self.size, spans, self.numbers, loops.combine(False, False))
        return y, sums[0]

    def dequantize(self, codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        size, zero = self.size, grid.zero_point
        y = torch.empty_like(codes, dtype=dtype) if self.is_small else empty_like(codes, dtype, scratch=True)
        fields = (
            *(0, 0, 0, 0, y.data_ptr(), size, 0, 0, codes.data_ptr(), size, grid.scale.data_ptr(), 1),
            *(0 if zero is None else zero.data_ptr(), zero is not None, 0, 0, 0, 0, *self.numbers),
        )
        job.run_on_addresses(loops.dequantize(self.dtype, False, True), self.cut, size, fields)
        return y
