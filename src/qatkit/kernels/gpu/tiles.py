"""Where a program's tile lies: among the elements, the scales, the mask and the partial results."""

import triton
import triton.language as tl


@triton.jit
def locate(
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tile's slab, band and chunk, its elements' offsets, and which of them exist. All are 64-bit."""
    program = tl.program_id(0).to(tl.int64) + first
    chunk = program % chunks
    band = program // chunks % bands
    slab = program // chunks // bands
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = chunk * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return slab, band, chunk, (slab * height + row) * length + column, (row < height) & (column < length)


@triton.jit
def locate_groups(
    slab: tl.tensor,
    band: tl.tensor,
    chunk: tl.tensor,
    height: tl.tensor,
    repeats: tl.tensor,
    channels: tl.tensor,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the group of each row or of each column, and which of them exist."""
    if WALK == "across":
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        group = slab * channels + column
        exists = column < channels
    else:
        group = band * ROWS + tl.arange(0, ROWS)[:, None]
        exists = group < height
        if WALK == "repeated":
            group = group // channels // repeats * channels + group % channels
    return group, exists


@triton.jit
def locate_bytes(
    slab: tl.tensor,
    band: tl.tensor,
    chunk: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the offsets of the tile's mask bytes, and which of them exist."""
    width = (length - 1) // 8 + 1
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    byte = chunk * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    return (slab * height + row) * width + byte, (row < height) & (byte < width)


@triton.jit
def store_partials(
    partial: tl.tensor,
    third: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    slab: tl.tensor,
    band: tl.tensor,
    chunk: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write three results of reducing the tile along ``AXIS``, each into its own third of ``partial``."""
    if AXIS == 0:
        column = chunk * COLUMNS + tl.arange(0, COLUMNS)
        slot = (slab * bands + band) * length + column
        exists = column < length
    else:
        row = band * ROWS + tl.arange(0, ROWS)
        slot = row * chunks + chunk
        exists = row < height
    tl.store(partial + slot, a, mask=exists)
    tl.store(partial + slot + third, b, mask=exists)
    tl.store(partial + slot + third + third, c, mask=exists)
