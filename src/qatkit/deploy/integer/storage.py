"""The buffers of a converted model: weight codes, packed where they are narrower than a byte, and biases."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.passes.freezing import FrozenLayer, FrozenWeight
from qatkit.quantizers.quantizer import KeepsPrecision


def _regroup(fields: Tensor, width: int, new_width: int, new_count: int) -> Tensor:
    """Read each row as a string of bits, lowest first, and cut it into fields of another width."""
    word = math.lcm(width, new_width)  # At most 56 bits.
    fields = F.pad(fields, (0, -fields.shape[1] % (word // width))).unflatten(1, (-1, word // width))
    words = (fields.long() << torch.arange(0, word, width)).sum(-1, keepdim=True)
    cut = (words >> torch.arange(0, word, new_width)) & (2**new_width - 1)
    return cut.flatten(1)[:, :new_count].to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Return a row of bytes for each row of ``codes``, in two's complement with the first code in the lowest bits."""
    return _regroup(codes & (2**bits - 1), bits, 8, -(-codes.shape[1] * bits // 8)).contiguous()


def unpack(packed: Tensor, bits: int, count: int, signed: bool) -> Tensor:
    """Undo ``pack`` for rows of ``count`` codes."""
    codes, half = _regroup(packed, 8, bits, count).int(), 2 ** (bits - 1)
    return (codes ^ half) - half if signed else codes


class IntegerWeight(KeepsPrecision):
    """``weight = (codes - zero_point) * scale``.

    Attributes:
        negated: for packed codes, the channels that are stored with the other sign. Folding a negative batch-norm gain
            turns a 4-bit -8 into +8, which four bits can't hold.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    negated: Tensor | None

    def __init__(self, frozen: FrozenWeight) -> None:
        super().__init__()
        self.shape, self.groups, self.bits = tuple(frozen.codes.shape), frozen.groups, frozen.bits
        codes, signed, negated = frozen.codes, frozen.zero_point is None, None
        if self.bits < 8:
            if signed and self.groups.axis is not None and self.groups.block is None:
                negated = codes.movedim(self.groups.axis, 0).flatten(1).amax(1) >= 2 ** (self.bits - 1)
                codes = torch.where(self.groups.spread(negated, self.shape), -codes, codes)
            codes = pack(codes.flatten(1), self.bits)
        elif self.bits > 8:
            codes = codes.to(torch.int16 if signed else torch.uint16)
        held = {"codes": codes, "scale": frozen.scale, "zero_point": frozen.zero_point, "negated": negated}
        for name, tensor in held.items():
            self.register_buffer(name, None if tensor is None else tensor.clone(memory_format=torch.contiguous_format))

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.bits} bits"

    def centered(self, rows: Tensor | None = None) -> Tensor:
        """Return the codes less the zero point, as int32 or for FP8 as floats: all, or some ``rows`` of a table."""
        codes = self.codes
        if rows is not None:
            codes = codes.view(torch.uint8).index_select(0, rows).view(codes.dtype)
        if self.bits < 8:
            codes = unpack(codes, self.bits, math.prod(self.shape[1:]), self.zero_point is None)
            codes = codes.unflatten(1, self.shape[1:])
        codes = codes.float() if codes.is_floating_point() else codes.int()
        if self.negated is not None:
            codes = torch.where(self._spread(self.negated, rows), -codes, codes)
        return codes if self.zero_point is None else codes - self._spread(self.zero_point, rows)

    def dequantized(self, rows: Tensor | None = None) -> Tensor:
        return self.centered(rows) * self._spread(self.scale, rows)

    def _spread(self, values: Tensor, rows: Tensor | None) -> Tensor:
        if rows is not None and self.groups.axis is not None:
            values = values.index_select(0, rows)
        return self.groups.spread(values, self.shape)


class IntegerBias(KeepsPrecision):
    """A layer's bias with its batch norm folded in: int32 codes at ``scale``, or floats if that is None."""

    values: Tensor | None
    scale: Tensor | None

    def __init__(self, frozen: FrozenLayer) -> None:
        super().__init__()
        for name, tensor in (("values", frozen.bias), ("scale", frozen.bias_scale)):
            self.register_buffer(name, None if tensor is None else tensor.detach().clone())

    def dequantized(self) -> Tensor | None:
        return self.values if self.values is None or self.scale is None else self.values * self.scale


def placeholder(tensor: Tensor) -> Tensor:
    """Return a stand-in of the same shape and type that takes no memory. It is NaN, so that no use goes unnoticed."""
    return torch.full((), math.nan, dtype=tensor.dtype).expand(tensor.shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride()) and bool(tensor[(0,) * tensor.dim()].isnan())
