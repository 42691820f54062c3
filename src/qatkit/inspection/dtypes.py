"""The names of number types, and what a name tells."""

import re

import numpy as np
from onnx import helper

_SHORT_NAMES = {"float8_e4m3fn": "fp8 e4m3", "float8_e5m2": "fp8 e5m2", "float4_e2m1fn": "fp4 e2m1"}


def type_name(dtype: np.dtype | int) -> str:
    """Name one of NumPy's types, or one of ONNX's by its number."""
    name = (helper.tensor_dtype_to_np_dtype(dtype) if isinstance(dtype, int) else dtype).name
    return _SHORT_NAMES.get(name, name)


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


def with_bits(name: str, bits: int | None) -> str:
    return name if bits is None or bits >= width(name) else f"{name} ({bits}-bit)"


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes in each byte, the lowest first, along a new last axis."""
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    codes &= 2**bits - 1
    return codes
