"""The buffers of a converted model: weight codes, packed where they are narrower than a byte, and biases."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.formats.groups import Groups
from qatkit.formats.tensor import QuantizedTensor
from qatkit.passes.freezing import FrozenLayer
from qatkit.quantizers.quantizer import KeepsPrecision
from qatkit.support.pickling import State, Versioned
from qatkit.support.torch_internals import tensor_tables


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


class _Buffers(Versioned, KeepsPrecision):
    def _hold(self, tensors: dict[str, Tensor | None], settings: dict[str, Any]) -> None:
        KeepsPrecision.__init__(self)
        self.settings = settings
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor if tensor is None else tensor.detach().contiguous())

    def state(self) -> State:
        return {"tensors": dict(tensor_tables(self)[1]), "settings": self.settings}

    def restore(self, state: State) -> None:
        self._hold(**state)


class IntegerWeight(_Buffers):
    """A ``QuantizedTensor`` as buffers.

    Attributes:
        negated: for packed codes, the channels that are stored with the other sign. Folding a negative batch-norm gain
            turns a 4-bit -8 into +8, which four bits can't hold.
    """

    kind = "integer weight"
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    negated: Tensor | None

    def __init__(self, weight: QuantizedTensor) -> None:
        codes, groups, bits, signed, negated = weight.codes, weight.groups, weight.bits, weight.zero_point is None, None
        if bits < 8:
            if signed and groups.axis is not None and groups.block is None:
                negated = codes.movedim(groups.axis, 0).flatten(1).amax(1) >= 2 ** (bits - 1)
                codes = torch.where(groups.expand(negated, codes.shape), -codes, codes)
            codes = pack(codes.flatten(1), bits)
        elif bits > 8:
            codes = codes.to(torch.int16 if signed else torch.uint16)
        self._hold(
            {"codes": codes, "scale": weight.scale.clone(), "zero_point": weight.zero_point, "negated": negated},
            {"shape": tuple(weight.codes.shape), "groups": tuple(groups), "bits": bits, "type": weight.type},
        )

    def extra_repr(self) -> str:
        return f"{self.settings['shape']}, {self.settings['bits']} bits"

    def unpacked(self, rows: Tensor | None = None) -> QuantizedTensor:
        """Return the whole weight, or some ``rows`` of a table."""
        shape, bits, groups = self.settings["shape"], self.settings["bits"], Groups(*self.settings["groups"])
        codes, grid = self.codes, [self.scale, self.zero_point, self.negated]
        if rows is not None:
            codes = codes.view(torch.uint8).index_select(0, rows).view(codes.dtype)
            grid = [t if t is None or groups.axis is None else t.index_select(0, rows) for t in grid]
        scale, zero_point, negated = grid
        if bits < 8:
            codes = unpack(codes, bits, math.prod(shape[1:]), zero_point is None).unflatten(1, shape[1:])
        if negated is not None:
            codes = torch.where(groups.expand(negated, shape), -codes, codes)
        assert scale is not None
        return QuantizedTensor("", codes, scale, zero_point, groups, bits, self.settings["type"])


class IntegerBias(_Buffers):
    """A layer's bias with its batch norm folded in: int32 codes at ``scale``, or floats if that is None."""

    kind = "integer bias"
    values: Tensor | None
    scale: Tensor | None

    def __init__(self, layer: FrozenLayer) -> None:
        self._hold({"values": None if layer.bias is None else layer.bias.clone(), "scale": layer.bias_scale}, {})

    def dequantized(self) -> Tensor | None:
        return self.values if self.values is None or self.scale is None else self.values * self.scale


class IntegerStore(NamedTuple):
    """All that a converted model stores. ``keys`` maps the names of a site and a quantizer to a key of ``weights``."""

    weights: dict[str, IntegerWeight]
    biases: dict[str, IntegerBias]
    keys: dict[tuple[str, str], str]


def placeholder(tensor: Tensor) -> Tensor:
    """Return a stand-in of the same shape and type that takes no memory. It is NaN, so that no use goes unnoticed."""
    return torch.full((), math.nan, dtype=tensor.dtype).expand(tensor.shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride()) and bool(tensor[(0,) * tensor.dim()].isnan())
