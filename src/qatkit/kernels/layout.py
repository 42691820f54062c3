"""How a dense tensor, its grid and its mask line up in memory. Fused kernels walk this and never see strides."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.kernels.grid import Grid, Quantized
from qatkit.kernels.reference import code_limits


class Layout(NamedTuple):
    """A tensor in memory order as ``[outer, repeats, channels, run]``, with scales ``[outer, 1, channels, 1]``.

    Per tensor that is one run; per channel, one ``outer``; blocks along a leading axis use all four.

    Attributes:
        order: the axes from the slowest in memory to the fastest.
        groups: the shape, at the tensor's rank, to which the scales are expanded. It is their own unless they
            alternate with shared axes more often than the four sizes can express.
        as_is: whether contiguous scales of the given shape are in kernel order already.
    """

    outer: int
    repeats: int
    channels: int
    run: int
    order: tuple[int, ...]
    groups: tuple[int, ...]
    as_is: bool

    @property
    def across(self) -> bool:
        """Whether neighbouring elements have different scales."""
        return self.run == 1 and self.channels > 1

    @property
    def rows(self) -> int:
        return self.outer * self.repeats * (1 if self.across else self.channels)

    @property
    def length(self) -> int:
        return self.channels if self.across else self.run

    def arrange(self, parameter: Tensor) -> Tensor:
        """Return one float32 value per group, contiguous in kernel order."""
        if parameter.dtype != torch.float32:
            parameter = parameter.float()
        if self.as_is and parameter.numel() == self.outer * self.channels:
            return parameter.contiguous()
        return parameter.expand(self.groups).permute(self.order).contiguous()

    def restore(self, values: Tensor) -> Tensor:
        """Undo ``arrange``: return per-group ``values`` in the shape ``groups``."""
        if self.as_is:
            return values.view(self.groups)
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return values.view([self.groups[axis] for axis in self.order]).permute(inverse)


class BitMask(NamedTuple):
    """One bit per element, each row padded to whole bytes, and what it takes to walk them again."""

    bits: Tensor
    layout: Layout
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def checked(self, size: int, g: Tensor) -> Tensor:
        """Return the bits, for a kernel that will read ``size`` bytes of them beside ``g``."""
        return checked_saved(g, self.bits, size, torch.uint8)


def checked_saved(g: Tensor, saved: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return a tensor that forward saved, once it is safe for a kernel to read. A user's hook may have replaced it."""
    if saved.dtype != dtype or saved.numel() != size or saved.device != g.device:
        raise ValueError("the gradient mask was changed between forward and backward")
    return saved.contiguous()


@functools.lru_cache(maxsize=4096)
def find_layout(shape: tuple[int, ...], strides: tuple[int, ...], scales: tuple[int, ...]) -> Layout | None:
    """Return the layout, or None if the tensor has gaps or overlaps. Raise if the scales do not broadcast to it."""
    groups = (1,) * (len(shape) - len(scales)) + tuple(scales)
    if len(groups) != len(shape) or any(g not in (1, size) for g, size in zip(groups, shape, strict=True)):
        raise ValueError(f"scales of shape {tuple(scales)} do not broadcast to a tensor of shape {tuple(shape)}")
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    axes = [axis for axis in order if shape[axis] != 1]
    if any(strides[axis] != math.prod(shape[a] for a in axes[i + 1 :]) for i, axis in enumerate(axes)):
        return None
    sizes, slot = [1, 1, 1, 1], 3
    for axis in reversed(axes):
        if (groups[axis] != 1) != (slot % 2 == 0):
            slot -= 1
        if slot < 0:
            return Layout(1, 1, math.prod(shape), 1, order, tuple(shape), as_is=False)
        sizes[slot] *= shape[axis]
    varying = [axis for axis in axes if groups[axis] != 1]
    return Layout(sizes[0], sizes[1], sizes[2], sizes[3], order, groups, as_is=varying == sorted(varying))


def dense(x: Tensor, scales: tuple[int, ...]) -> tuple[Tensor, Layout]:
    """Return ``x``, copied if it has gaps or overlaps, and its layout."""
    layout = find_layout(x.shape, x.stride(), scales)
    return (x, layout) if layout is not None else dense(x.contiguous(), scales)


def dense_codes(codes: Tensor, scales: tuple[int, ...]) -> tuple[Tensor, Layout]:
    """Like ``dense``, for a tensor that a kernel will read as bytes."""
    if codes.dtype != torch.uint8:
        raise ValueError(f"codes must be uint8, not {codes.dtype}")
    return dense(codes, scales)


def check_seen(seen: Tensor, x: Tensor) -> None:
    if seen.shape != (3,) or seen.dtype != torch.float32 or seen.device != x.device or not seen.is_contiguous():
        raise ValueError(f"statistics must be three contiguous float32 values on {x.device}")


def table_fields(grid: Grid) -> tuple[Tensor | float, ...]:
    """Return the rows of a grid's table, if it is not affine: scale, lo, hi, shift, gain, step, low and high."""
    lo, hi = code_limits(grid)
    low, high = grid.bounds if grid.inside == "bounds" and grid.bounds else (lo, hi)
    optional = ((grid.shift, 0.0), (grid.gain, 1.0), (grid.step, grid.scale))
    return grid.scale, lo, hi, *(default if value is None else value for value, default in optional), low, high


def finish_quantize(
    x: Tensor, y: Tensor, layout: Layout, bits: Tensor | None, codes: Tensor | None, inplace: bool
) -> Quantized:
    """Return what a kernel wrote for ``x``. With ``inplace``, ``y`` is x itself or the dense copy that stood in."""
    mask = None if bits is None else BitMask(bits, layout, y.shape, y.stride())
    if inplace and y is not x:
        y = x.copy_(y)
    elif inplace:
        torch.autograd.graph.increment_version(x)  # Autograd did not see the kernel's write.
    return Quantized(y, mask, codes)


def with_strides(g: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Return ``g`` in the memory order of the dense tensor whose gradient it is."""
    if g.shape != shape:
        raise ValueError(f"a gradient of shape {tuple(g.shape)} does not fit a tensor of shape {tuple(shape)}")
    if g.stride() == strides and not g.is_neg():
        return g
    return torch.empty_strided(shape, strides, dtype=g.dtype, device=g.device).copy_(g)
