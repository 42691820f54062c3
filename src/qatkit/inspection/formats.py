"""How a weight or an activation is represented, as data and in words."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

_SHORT_NAMES = {"float8_e4m3fn": "fp8 e4m3", "float8_e5m2": "fp8 e5m2", "float4_e2m1fn": "fp4 e2m1"}


def type_name(dtype: np.dtype) -> str:
    return _SHORT_NAMES.get(dtype.name, dtype.name)


def width(name: str) -> int:
    """Return the bits of a type, which are the first number in its name."""
    found = re.search(r"\d+", name)
    return int(found.group()) if found else 8


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))


def limits(name: str) -> tuple[int, int]:
    count = 2 ** width(name)
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def bits_between(low: float, high: float) -> int:
    return max(round(high - low).bit_length(), 1)


def _with_bits(name: str, bits: int | None) -> str:
    return name if bits is None or bits >= width(name) else f"{name} ({bits}-bit)"


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """``type`` is that of the codes, and ``stored`` that in the file. A float weight has no ``granularity``."""

    type: str
    stored: str
    bits: int
    granularity: Literal["tensor", "channel", "block"] | None = None
    block_size: int | None = None
    zero_point: int | Literal["varies"] | None = None

    def __str__(self) -> str:
        if self.granularity is None:
            return self.stored
        kind = self.stored if width(self.stored) < width(self.type) else self.type
        scales = f"blocks of {self.block_size}" if self.granularity == "block" else f"per {self.granularity}"
        parts = [_with_bits(kind, self.bits), scales]
        if self.zero_point is not None:
            parts.append("asymmetric" if self.zero_point == "varies" else f"zero point {self.zero_point}")
        if width(self.stored) > width(self.type):
            parts.append(f"stored as {self.stored}")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class ActivationFormat:
    """``scaling`` is None for what has no grid: floats, indices and raw sums."""

    type: str = "float"
    bits: int | None = None
    scaling: Literal["static", "dynamic", "per token"] | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, (_with_bits(self.type, self.bits), self.scaling)))
