"""How the scales of a weight's blocks are stored. Each is a float16, which may use fewer of its bits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0
SHARED_MANTISSA = 7  # A scale with so many bits is exact in both bfloat16 and float16.


class Blocks(NamedTuple):
    """The blocks of a number type. A weight's value is ``level * scale + shift``, with its block's scale and shift.

    As in ggml's K-quants, ``group`` blocks make a super-block, which has one float16 super-scale. A block's scale is
    that times a small integer multiplier, and its shift is stored in the same way. With ``group=1`` there are no
    multipliers, and the super-scale is the block's scale.

    Attributes:
        size: how many weights share a scale.
        stored_bytes: what a file takes for one super-block.
        shifts: whether blocks have a shift.
        multipliers: the least and the greatest multiplier.
        mantissa: how many bits a super-scale has under its leading one: 10 for float16, 3 for E4M3, 0 for E8M0.
        signs: whether a scale may be negative.
        tensor_scale: whether the super-scales are stored as E4M3, divided by one power of two for the whole tensor.
        whole_rows: whether a block is a row, however long.
    """

    size: int
    stored_bytes: int
    shifts: bool = False
    group: int = 1
    multipliers: tuple[int, int] = (1, 1)
    mantissa: int = 10
    signs: bool = True
    tensor_scale: bool = False
    whole_rows: bool = False

    @property
    def span(self) -> int:
        """The weights in a super-block. The length of a row must be a multiple of it."""
        return self.size * self.group


def tensor_scale_for(greatest: Tensor) -> Tensor:
    """Return the power of two that takes the greatest super-scale to 224 or more, and to less than E4M3's 448."""
    return 256 / _leading_power(greatest.float().clamp_min(SMALLEST_HALF) / 0.875)


def _leading_power(size: Tensor) -> Tensor:
    return (size.view(torch.int32) & 0x7F800000).view(torch.float32)


def shortened(scale: Tensor, mantissa: int = SHARED_MANTISSA, least: Any = SMALLEST_HALF) -> Tensor:
    """Round to a float16 with so many bits under its leading one. The gradient ignores the rounding."""
    size = scale.detach().abs().clamp_max(2.0**15 * (2 - 2.0**-mantissa)).clamp_min(least)
    # This rounds by arithmetic, since a compiler would drop a cast to float16 and back.
    quantum = _leading_power(size).mul(2.0**-mantissa).clamp_min(least)
    return (size / quantum).round() * quantum * scale.detach().sign() + (scale - scale.detach())


class BlockScales(NamedTuple):
    """The scales of a matrix whose blocks run along its rows. The last axis holds the scale, and then any shift.

    Attributes:
        super_scales: ``[rows, super-blocks, 1 or 2]``, with the values of float16.
        multipliers: ``[rows, blocks, 1 or 2]``, or None where a super-block is one block.
    """

    super_scales: Tensor
    multipliers: Tensor | None = None

    @classmethod
    def concatenated(cls, parts: Iterable["BlockScales"]) -> "BlockScales":
        """Return the scales of matrices that lie one below another."""
        super_scales, multipliers = zip(*parts, strict=True)
        return cls(torch.cat(super_scales), None if multipliers[0] is None else torch.cat(multipliers))

    def moved(self, offsets: Tensor, mantissa: int, tensor_scale: Tensor | None = None) -> "BlockScales":
        """Multiply each super-scale by ``exp(offsets)`` and round it as stored. The gradient ignores the rounding."""
        exact = self.super_scales.float() * offsets.exp()
        least: Any = SMALLEST_HALF if tensor_scale is None else (2.0**-9 / tensor_scale).clamp_min(SMALLEST_HALF)
        return self._replace(super_scales=shortened(exact, mantissa, least))

    def per_block(self) -> tuple[Tensor, Tensor | None]:
        """Return each block's scale and shift. The products are exact in float32."""
        both = self.super_scales.float()
        if self.multipliers is not None:
            both = (both.unsqueeze(2) * self.multipliers.unflatten(1, (both.shape[1], -1))).flatten(1, 2)
        return both[..., 0], both[..., 1] if both.shape[2] > 1 else None

    def values(self, levels: Tensor) -> Tensor:
        """Return the float32 matrix that has these levels."""
        scale, shift = self.per_block()
        levels = levels.float() if levels.is_floating_point() else levels
        values = levels.unflatten(1, (scale.shape[1], -1)) * scale.unsqueeze(2)
        return (values if shift is None else values + shift.unsqueeze(2)).flatten(1)

    def rows(self, some: Tensor | slice) -> "BlockScales":
        return BlockScales(self.super_scales[some], None if self.multipliers is None else self.multipliers[some])

    def to(self, device: torch.device | str) -> "BlockScales":
        return BlockScales(
            self.super_scales.to(device), None if self.multipliers is None else self.multipliers.to(device)
        )
