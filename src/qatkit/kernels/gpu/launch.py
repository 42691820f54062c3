"""How a layout is cut into tiles, and the launch of one program for each."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from qatkit.kernels.layout import Layout
from qatkit.support.errors import first_line, is_out_of_memory

_TILE = 2048
_SMALLEST_TILE = 128  # With more threads than elements, a thread could read what its twin has overwritten in place.
_MOST_PROGRAMS = 2**31 - 1  # CUDA's limit on the first axis of a launch.


class LaunchError(Exception):
    """Triton could not compile, load or start a kernel."""


class Tiling(NamedTuple):
    """A tensor as ``slabs`` matrices of ``height`` by ``length``, each cut into ``bands`` by ``chunks`` tiles.

    Attributes:
        walk: a scale belongs to one of the ``rows``, to rows that are ``repeated``, or to a column (``across``).
        rows: the height of a tile. Short rows are stacked until it is full.
        columns: its width, a multiple of 8 so that tiles never share a byte of the mask.
        partials: the shape of the tiles' results per group. Reducing axes 1 and 3 leaves one for each group.
    """

    walk: Literal["rows", "repeated", "across"]
    slabs: int
    height: int
    length: int
    bands: int
    chunks: int
    rows: int
    columns: int
    partials: tuple[int, int, int, int]

    @property
    def programs(self) -> int:
        return self.slabs * self.bands * self.chunks

    @property
    def mask_bytes(self) -> int:
        return self.slabs * self.height * -(-self.length // 8)


@functools.lru_cache(maxsize=4096)
def tiling(layout: Layout) -> Tiling:
    outer, repeats, channels, length = layout.outer, layout.repeats, layout.channels, layout.length
    columns = min(max(next_power_of_2(length), 8), _TILE)
    if layout.across:
        # Tall tiles, since each leaves a partial result for every column.
        columns = min(columns, max(_TILE // next_power_of_2(repeats), 64))
        rows = max(min(next_power_of_2(repeats), _TILE // columns), _SMALLEST_TILE // columns)
        bands, chunks = -(-repeats // rows), -(-length // columns)
        return Tiling("across", outer, repeats, length, bands, chunks, rows, columns, (outer, bands, channels, 1))
    while layout.rows > 1 and columns > 128 and -length % columns > length // 8:
        columns //= 2  # The last tile of each row would be mostly padding.
    rows = _TILE // columns
    bands, chunks = -(-layout.rows // rows), -(-length // columns)
    partials = (outer, repeats, channels, chunks)
    return Tiling("repeated" if repeats > 1 else "rows", 1, layout.rows, length, bands, chunks, rows, columns, partials)


def launch(kernel: Any, programs: int, x: Tensor, *args: Any, **constants: Any) -> None:
    """Queue ``kernel`` on the current stream of the device that holds ``x``, its first argument."""
    with torch.cuda.device(x.get_device()):
        try:
            # A fused multiply-add rounds once where the reference rounds twice.
            kernel[(programs,)](x, *args, **constants, enable_fp_fusion=False)
        except Exception as error:  # Those of Triton, its assembler and the C compiler have no common base.
            if is_out_of_memory(error):
                raise
            raise LaunchError(first_line(error)) from error


def over_tiles(kernel: Any, cut: Tiling, *args: Any, **constants: Any) -> None:
    """Run ``kernel`` on every tile. The sizes that locate a tile follow ``args``."""
    programs, warps = cut.programs, max(cut.rows * cut.columns // 512, 1)
    for first in range(0, programs, _MOST_PROGRAMS):
        sizes = (first, cut.height, cut.length, cut.bands, cut.chunks)
        count = min(programs - first, _MOST_PROGRAMS)
        launch(kernel, count, *args, sizes, **constants, ROWS=cut.rows, COLUMNS=cut.columns, num_warps=warps)
