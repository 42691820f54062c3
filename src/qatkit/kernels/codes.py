"""A quantized tensor kept for backward as one byte per element."""

from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.grid import Grid


class Codes:
    """Pass one to ``fake_quantize``, which fills it in the same pass if the grid has few enough levels.

    The codes give back every finite value exactly. A NaN comes back as the lowest level, but it has made the loss NaN
    by then.
    """

    __slots__ = ("backend", "data", "dtype", "grid")

    def __init__(self) -> None:
        self.data: Tensor | None = None

    def fill(self, data: Tensor, grid: Grid, dtype: torch.dtype, backend: Any) -> None:
        # The scale may be a buffer that moves on before the last backward.
        zero = None if grid.zero_point is None else grid.zero_point.detach()
        self.grid = Grid(grid.scale.detach().clone(), zero, grid.qmin, grid.qmax)
        self.data, self.dtype, self.backend = data, dtype, backend


def fits_a_byte(grid: Grid) -> bool:
    return grid.is_affine and grid.levels == "int" and bool(grid.qmax - grid.qmin < 256)
