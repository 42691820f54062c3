"""A tensor as its codes, which is how training hands a weight to every writer."""

from typing import NamedTuple

from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.formats.groups import Groups
from qatkit.formats.types import NUMBER_TYPES, SMALLEST_SCALE
from qatkit.kernels import Grid


class QuantizedTensor(NamedTuple):
    """``(codes - zero_point) * scale``, with the scales laid out by ``groups``.

    Attributes:
        zero_point: None for signed codes around 0.
        type: the codes' row in the table of number types.
        blocks: for searched scales, these as they are stored, with any shifts.
        block_height: how many rows of a matrix have the same scales, which a file then stores only once.
        is_kept: whether these are the very codes that the model's checkpoint shipped with.
    """

    name: str
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    groups: Groups
    bits: int
    type: str = "int"
    blocks: BlockScales | None = None
    block_height: int = 1
    is_kept: bool = False

    @classmethod
    def of(cls, name: str, x: Tensor, grid: Grid, groups: Groups, bits: int, type: str = "int") -> "QuantizedTensor":
        """Return ``x`` on a grid that has zero among its levels, and tensors in the shape of stored scales."""
        codes, zero = groups.codes(x, grid), grid.zero_point
        dtype = NUMBER_TYPES[type].dtype(bits, zero is None)
        if zero is not None:
            codes, zero = codes + groups.expand(zero, x.shape), zero.to(dtype)
        scale = grid.output_step.detach().float().clamp_min(SMALLEST_SCALE)
        return cls(name, codes.to(dtype), scale, zero, groups, bits, type)

    @property
    def is_integer(self) -> bool:
        return NUMBER_TYPES[self.type].is_integer

    def centered(self) -> Tensor:
        """Return the codes less their zero point, as int32 if they are integers and otherwise as floats."""
        codes = self.codes.int() if self.is_integer else self.codes.float()
        return codes if self.zero_point is None else codes - self.groups.expand(self.zero_point.int(), codes.shape)

    def dequantize(self) -> Tensor:
        """Return the float32 values, bit for bit those that the model trained with."""
        if self.blocks is not None:
            return self.groups.from_rows(self.blocks.values(self.groups.as_rows(self.codes)), self.codes.shape)
        return self.centered() * self.groups.expand(self.scale, self.codes.shape)

    def rows(self, some: Tensor | slice = slice(None)) -> "QuantizedTensor":
        """Return a weight with searched scales as a matrix with a row for each output, or only ``some`` of those rows.

        The matrices of a stack of experts come one below another.
        """
        assert self.blocks is not None
        groups, blocks = self.groups, self.blocks.rows(some)
        scale = (self.scale if groups.block is None else groups.as_rows(self.scale))[some]
        in_rows = Groups(int(groups.block is not None), groups.block)
        return self._replace(codes=groups.as_rows(self.codes)[some], scale=scale, groups=in_rows, blocks=blocks)

    def transposed(self) -> "QuantizedTensor":
        axis, block = self.groups
        zero = None if self.zero_point is None else self.zero_point.t()
        groups = Groups(None if axis is None else 1 - axis, block)
        return self._replace(codes=self.codes.t(), scale=self.scale.t(), zero_point=zero, groups=groups)
