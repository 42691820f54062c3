"""Where a program's tile lies: among the elements, the scales, the mask and the partial results.

``cut`` holds the number of the launch's first tile, and the height, length, bands and chunks of a ``Tiling``.
``tile`` holds a tile's slab, band and chunk, and the numbers of its rows and of its columns. All of those are 64-bit.
"""

import triton
import triton.language as tl


@triton.jit
def locate(cut: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's tile, its elements' offsets, and which of them exist."""
    first, height, length, bands, chunks = cut
    program = tl.program_id(0).to(tl.int64) + first
    chunk = program % chunks
    band = program // chunks % bands
    slab = program // chunks // bands
    rows = band * ROWS + tl.arange(0, ROWS)
    columns = chunk * COLUMNS + tl.arange(0, COLUMNS)
    offsets = (slab * height + rows[:, None]) * length + columns[None, :]
    return (slab, band, chunk, rows, columns), offsets, (rows[:, None] < height) & (columns[None, :] < length)


@triton.jit
def locate_groups(
    cut: tl.tuple, tile: tl.tuple, repeats: tl.tensor, channels: tl.tensor, WALK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the group of each row or of each column, and which of them exist."""
    _first, height, _length, _bands, _chunks = cut
    slab, _band, _chunk, rows, columns = tile
    if WALK == "across":
        group = slab * channels + columns[None, :]
        exists = columns[None, :] < channels
    else:
        group = rows[:, None]
        exists = group < height
        if WALK == "repeated":
            group = group // channels // repeats * channels + group % channels
    return group, exists


@triton.jit
def locate_bytes(cut: tl.tuple, tile: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the offsets of the tile's mask bytes, and which of them exist."""
    _first, height, length, _bands, _chunks = cut
    slab, _band, chunk, rows, _columns = tile
    width = (length - 1) // 8 + 1
    byte = chunk * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    return (slab * height + rows[:, None]) * width + byte, (rows[:, None] < height) & (byte < width)


@triton.jit
def store_partials(
    partial: tl.tensor, third: tl.tensor, results: tl.tuple, cut: tl.tuple, tile: tl.tuple, AXIS: tl.constexpr
) -> None:
    """Write three results of reducing the tile along ``AXIS``, each into its own third of ``partial``."""
    _first, height, length, bands, chunks = cut
    slab, band, chunk, rows, columns = tile
    if AXIS == 0:
        slot = (slab * bands + band) * length + columns
        exists = columns < length
    else:
        slot = rows * chunks + chunk
        exists = rows < height
    tl.store(partial + slot, results[0], mask=exists)
    tl.store(partial + slot + third, results[1], mask=exists)
    tl.store(partial + slot + third + third, results[2], mask=exists)
