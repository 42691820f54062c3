"""How ggml's types store the scales of their blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0


class Blocks(NamedTuple):
    """A value is ``level * scale + shift``. Scales and shifts have signs.

    Attributes:
        size: how many weights share a scale.
        stored_bytes: what a file takes for ``span`` weights.
        group: how many blocks share one unit in float16. Each has its scale, and its shift, as a multiple of a unit.
        multipliers: the least and the greatest of those.
    """

    size: int
    stored_bytes: int
    shifts: bool = False
    group: int = 1
    multipliers: tuple[int, int] = (1, 1)

    @property
    def span(self) -> int:
        """What the length of a row must be a multiple of."""
        return self.size * self.group


class BlockScales(NamedTuple):
    """The scales of a matrix whose blocks run along its rows. The last axis holds the scale, and then any shift.

    Attributes:
        units: ``[rows, groups, 1 or 2]``, with the values of float16.
        multipliers: ``[rows, blocks, 1 or 2]``, or None where each block has its own unit.
    """

    units: Tensor
    multipliers: Tensor | None = None

    def moved(self, offsets: Tensor) -> "BlockScales":
        """Return the scales with each unit times ``exp(offsets)``, rounded to float16, with the offsets' gradient."""
        exact = self.units.float() * offsets.exp()
        size = exact.detach().abs().clamp(SMALLEST_HALF, LARGEST_HALF)
        # Spelled out, since a compiler drops a cast there and back.
        quantum = (size.view(torch.int32) & 0x7F800000).view(torch.float32).mul(2.0**-10).clamp_min(SMALLEST_HALF)
        return self._replace(units=(size / quantum).round() * quantum * self.units.sign() + (exact - exact.detach()))

    def per_block(self) -> tuple[Tensor, Tensor | None]:
        """Return each block's scale and shift. The products are exact in float32."""
        both = self.units.float()
        if self.multipliers is not None:
            both = (both.unsqueeze(2) * self.multipliers.unflatten(1, (both.shape[1], -1))).flatten(1, 2)
        return both[..., 0], both[..., 1] if both.shape[2] > 1 else None

    def values(self, levels: Tensor) -> Tensor:
        """Return the float32 matrix that has these levels."""
        scale, shift = self.per_block()
        values = levels.unflatten(1, (scale.shape[1], -1)) * scale.unsqueeze(2)
        return (values if shift is None else values + shift.unsqueeze(2)).flatten(1)

    def to(self, device: torch.device | str) -> "BlockScales":
        return BlockScales(self.units.to(device), None if self.multipliers is None else self.multipliers.to(device))
