"""The values and ops of a phone's file, which each format's reader yields."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qatkit.inspection.dtypes import is_integer, unpack, width

VIEW = "view"
"""The op that a reader adds where two values are the same numbers, and nothing runs."""

# Ops that pass on the numbers of their first input, or some of them. LiteRT's, XNNPACK's and then ATen's.
_MOVES = frozenset({
    VIEW, "RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "STRIDED_SLICE", "SPLIT_V", "UNPACK", "DENSIFY",
    "BROADCAST_TO", "CAST",
    "StaticReshape", "StaticTranspose", "StaticSlice", "Copy",
    "et_view", "view_copy", "permute_copy", "t_copy", "transpose_copy", "squeeze_copy", "unsqueeze_copy", "slice_copy",
    "select_copy", "split_copy", "split_with_sizes_copy", "expand_copy", "alias_copy", "clone", "_clone_dim_order",
    "_to_copy", "_to_dim_order_copy",
})  # fmt: skip
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "Convert", "quantize_", "dequantize_", "choose_qparams")


@dataclass(eq=False)
class Value:
    """A tensor, or a number.

    Attributes:
        shape: None for an axis of any length.
        data: a constant's bytes, or None if they are in another file.
        encoding: how those bytes hold the numbers. ``offset`` is for packed codes that count up from the least one.
        scale: None unless the value is codes. It need not be a constant, and nor need ``zero``.
        blocks: whether there are several scales in a row.
        form: what else its user must know about an input or an output.
    """

    name: str
    type: str
    shape: list[int | None]
    constant: bool = False
    data: np.ndarray | None = None
    encoding: Literal["plain", "offset", "sparse"] = "plain"
    scale: "Value | None" = None
    zero: "Value | None" = None
    blocks: bool = False
    form: str | None = None
    source: "Op | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, numbers: np.ndarray | float) -> "Value":
        """Return a constant that the file holds among its structure, as it does most scales."""
        array = np.asarray(numbers)
        return cls("", array.dtype.name, list(array.shape), True, array.reshape(-1).view(np.uint8))

    @property
    def dims(self) -> list[int]:
        return [length or 0 for length in self.shape]

    @property
    def count(self) -> int:
        return math.prod(self.dims)

    @property
    def size(self) -> int:
        """The bytes of a constant, without padding."""
        whole = (self.count * width(self.type) + 7) // 8
        return whole if self.data is None else min(whole, len(self.data))

    @property
    def place(self) -> object:
        """What constants have in common that are stored once, as methods and tied layers share their weights."""
        return (self.name or self) if self.data is None else self.data.ctypes.data

    @property
    def is_float(self) -> bool:
        return "float" in self.type and width(self.type) > 8

    @property
    def origin(self) -> "Value":
        return list(self.lineage())[-1]

    def numbers(self) -> np.ndarray | None:
        """Return a constant's numbers in one row, if they can be read."""
        if self.data is None or self.encoding == "sparse":
            return None
        if (bits := width(self.type)) * self.count > 8 * len(self.data) or min(self.dims, default=0) < 0:
            raise ValueError(f"a tensor of shape {self.shape} has {len(self.data)} bytes")
        if bits >= 8:
            return self.data[: self.size].view(self.type)
        codes, half = unpack(self.data[: self.size], bits).reshape(-1)[: self.count].view(np.int8), 2 ** (bits - 1)
        if not self.type.startswith("u"):  # In place, since a table may fill much of the memory.
            codes ^= 0 if self.encoding == "offset" else half
            codes -= half
        return codes

    def lineage(self) -> Iterator["Value"]:
        """Yield this value, and those that it was moved or converted from."""
        value: Value | None = self
        seen = set()  # An op may write to its own input.
        while value is not None and value not in seen:
            seen.add(value)
            yield value
            op = value.source
            value = op.inputs[0] if op and not op.computes else None


@dataclass(eq=False)
class Op:
    """One call, which becomes the source of its outputs.

    Attributes:
        inputs: None for one that is left out, or is no tensor or number.
        backend: what runs it, or None if it takes no kernel.
        unread: for a delegate or a custom op whose inside can't be read, its bytes.
        scales_codes: whether it is a plain product that dequantizes its first input.
    """

    name: str
    inputs: list[Value | None]
    outputs: list[Value]
    backend: str | None = None
    unread: int | None = None
    scales_codes: bool = False

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.source = self

    def input(self, index: int | None) -> Value | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    @property
    def converts(self) -> bool:
        return self.scales_codes or self.name.startswith(_CONVERSIONS)

    @property
    def computes(self) -> bool:
        return not (self.converts or self.name in _MOVES)

    @property
    def gives_floats(self) -> bool:
        return any(value.is_float for value in self.outputs)

    @property
    def gives_codes(self) -> bool:
        return any(value.scale and is_integer(value.type) for value in self.outputs)


@dataclass
class Method:
    """A method of a ``.pte`` or a subgraph of a ``.tflite``. Only an entry point has inputs and outputs here."""

    name: str
    ops: list[Op]
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    constants: list[Value]
