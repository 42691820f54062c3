"""A layer with weights and its formats, whatever kind of file it is in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from qatkit.inspection.dtypes import width, with_bits

_WEIGHT_KEYS = ("type", "stored", "bits", "granularity", "block_size", "zero_point")
_ACTIVATION_KEYS = ("type", "bits", "scaling")


@dataclass(kw_only=True)
class Weight:
    """The format of a layer's weight.

    Attributes:
        type: the type of its codes. ``stored`` is the type of the tensor in the file, which may be another.
        granularity: None for a float weight.
    """

    type: str
    stored: str
    bits: int
    size: int
    granularity: Literal["tensor", "channel", "block"] | None = None
    block_size: int | None = None
    zero_point: int | Literal["varies"] | None = None
    scale: np.ndarray | None = None

    def __str__(self) -> str:
        if self.granularity is None:
            return self.stored
        kind = self.stored if width(self.stored) < width(self.type) else self.type
        scales = f"blocks of {self.block_size}" if self.granularity == "block" else f"per {self.granularity}"
        parts = [with_bits(kind, self.bits), scales]
        if self.zero_point is not None:
            parts.append("asymmetric" if self.zero_point == "varies" else f"zero point {self.zero_point}")
        if width(self.stored) > width(self.type):
            parts.append(f"stored as {self.stored}")
        return ", ".join(parts)


class Activation(NamedTuple):
    """The format of a layer's input or output.

    Attributes:
        scaling: None for a tensor without a grid: floats, indices and raw int32 sums.
        top: the greatest code, as a kernel for unsigned bytes sees it.
    """

    type: str = "float"
    bits: int | None = None
    scaling: Literal["static", "dynamic", "per token"] | None = None
    scale: np.ndarray | None = None
    top: int = 255

    def __str__(self) -> str:
        return " ".join(filter(None, (with_bits(self.type, self.bits), self.scaling)))


class Kernel(NamedTuple):
    op: str
    integer: bool


@dataclass(kw_only=True)
class Layer:
    """One use of one weight. Its codes are summed up and not kept.

    Attributes:
        kernel: what the runtime runs it with, if that is known.
        bias: the codes of a bias that is integer.
        peaks: with one scale for the whole weight, each output channel's greatest distance from the zero point.
    """

    name: str
    op: str
    weight: Weight
    input: Activation
    output: Activation
    kernel: Kernel | None = None
    bias: np.ndarray | None = None
    bias_scale: np.ndarray | None = None
    peaks: np.ndarray | None = None

    @property
    def quantized(self) -> bool:
        return self.weight.granularity is not None

    @property
    def runs_in_float(self) -> bool:
        """Whether quantized weights reach a float kernel."""
        return self.quantized and self.kernel is not None and not self.kernel.integer and self.kernel.op != "Constant"

    def note_peaks(self, rows: np.ndarray) -> None:
        """Take the weight's codes, with a row for each output channel."""
        if self.weight.granularity == "tensor" and isinstance(zero := self.weight.zero_point, int):
            self.peaks = np.maximum(rows.max(1).astype(np.int64) - zero, zero - rows.min(1).astype(np.int64))

    def as_data(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "op": self.op,
            "parameters": self.weight.size,
            "weight": fields_of(self.weight, _WEIGHT_KEYS),
            "input": fields_of(self.input, _ACTIVATION_KEYS),
            "output": fields_of(self.output, _ACTIVATION_KEYS),
            "kernel": self.kernel and self.kernel.op,
            "integer": self.kernel and self.kernel.integer,
        }


def number_uses(layers: Sequence[Layer]) -> None:
    """Give each layer a name of its own."""
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        layer.name += f" (use {seen[layer.name]})" if seen[layer.name] > 1 else ""


def common_zero_point(zero: np.ndarray | None, default: int) -> int | Literal["varies"]:
    if zero is None or not zero.size:
        return default
    zero = zero.astype(np.float64)
    return int(zero.flat[0]) if (zero == np.round(zero.flat[0])).all() else "varies"


def fields_of(source: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(source, key) for key in keys}
