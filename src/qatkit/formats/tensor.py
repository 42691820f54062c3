"""A tensor as its codes, which is how training hands a weight to every writer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.formats.groups import Groups
from qatkit.formats.pieces import Rows, row_pieces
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
        make_rows: for codes that are made on demand, the function behind ``rows``. ``codes`` and ``scale`` are then
            on the meta device, and tell only their shapes and types.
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
    make_rows: Callable[[Rows], "QuantizedTensor"] | None = None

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

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The number of all its ``rows``, and their length."""
        return self.groups.matrix_shape(self.codes.shape)

    def centered(self) -> Tensor:
        """Return the codes less their zero point, as int32 if they are integers and otherwise as floats."""
        codes = self.codes.int() if self.is_integer else self.codes.float()
        return codes if self.zero_point is None else codes - self.groups.expand(self.zero_point.int(), codes.shape)

    def dequantize(self) -> Tensor:
        """Return the float32 values, bit for bit those that the model trained with."""
        if self.make_rows is not None:
            return self.groups.from_rows(self.rows().dequantize(), self.codes.shape)
        if self.blocks is not None:
            return self.groups.from_rows(self.blocks.values(self.groups.as_rows(self.codes)), self.codes.shape)
        return self.centered() * self.groups.expand(self.scale, self.codes.shape)

    def rows(self, some: Rows = slice(None)) -> "QuantizedTensor":
        """Return a weight without zero points as a matrix with a row for each output, or only ``some`` of those rows.

        The matrices of a stack of experts come one below another.
        """
        if self.make_rows is not None:
            return self.make_rows(some)._replace(block_height=self.block_height, is_kept=self.is_kept)
        assert self.zero_point is None
        groups, blocks = self.groups, None if self.blocks is None else self.blocks.rows(some)
        scale = self.scale[some] if groups.block is None else groups.take_rows(self.scale, some)
        codes = groups.take_rows(self.codes, some)
        return self._replace(codes=codes, scale=scale, groups=groups.of_matrix(), blocks=blocks)

    def pieces(self, order: Tensor | None = None) -> Iterator["QuantizedTensor"]:
        """Yield all its ``rows``, or those in ``order``, a few at a time."""
        return map(self.rows, row_pieces(self.matrix_shape, order, multiple=self.block_height))

    def whole(self) -> "QuantizedTensor":
        """Return it with all its codes at hand."""
        if self.make_rows is None:
            return self
        rows, groups, size = self.rows(), self.groups, self.codes.shape
        scale = rows.scale if groups.block is None else groups.from_rows(rows.scale, size)
        codes = groups.from_rows(rows.codes, size).contiguous()
        return self._replace(codes=codes, scale=scale, blocks=rows.blocks, make_rows=None)

    def equals(self, other: "QuantizedTensor") -> bool:
        """Whether two weights have the same codes and the same values."""
        if self is other or (self.type, self.matrix_shape) != (other.type, other.matrix_shape):
            return self is other
        pairs = ((self.rows(some), other.rows(some)) for some in row_pieces(self.matrix_shape))
        return all(a.codes.equal(b.codes) and a.dequantize().equal(b.dequantize()) for a, b in pairs)

    def to(self, device: torch.device) -> "QuantizedTensor":
        """Return ``rows`` on a device."""
        blocks = None if self.blocks is None else self.blocks.to(device)
        return self._replace(codes=self.codes.to(device), scale=self.scale.to(device), blocks=blocks)

    def transposed(self) -> "QuantizedTensor":
        axis, block = self.groups
        zero = None if self.zero_point is None else self.zero_point.t()
        groups = Groups(None if axis is None else 1 - axis, block)
        return self._replace(codes=self.codes.t(), scale=self.scale.t(), zero_point=zero, groups=groups)
