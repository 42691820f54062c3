"""The table of number types: which levels a code has, how scales are stored, and how they follow from a range.

To add an 8-bit float type, add its row to ``FLOAT_LEVELS`` in ``kernels/grid.py`` and an ``_fp8`` row here.

To add one of ggml's block types, add a ``_ggml`` row here and its layout of bytes to the GGUF writer's ``packing.py``.
It then has a recipe of its own name. In ``targets/gguf/mix.py`` it may also get a fallback and a row of ``MIXES``.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.blocks import Blocks
from qatkit.kernels import divide
from qatkit.kernels.grid import FLOAT_LEVELS, Levels
from qatkit.kernels.rows import LARGEST_BOUND
from qatkit.kernels.rows import SMALLEST_SCALE as SMALLEST_SCALE

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The magnitudes of FP4's levels, in the order of their codes."""

_ROWS_AT_ONCE = 1024


def with_zero(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Stretch a range to hold zero, which padding needs exactly. The empty range (inf, -inf) becomes (0, 0)."""
    return low.clamp(-LARGEST_BOUND, 0.0), high.clamp(0.0, LARGEST_BOUND)


def cover(low: Tensor, high: Tensor, qmin: float, qmax: float, symmetric: bool) -> tuple[Tensor, Tensor | None]:
    """Return the scale and the zero point (None if symmetric) of the grid that covers a range and zero."""
    if symmetric:
        return divide(torch.maximum(-low, high), qmax).clamp(SMALLEST_SCALE, LARGEST_BOUND / qmax), None
    low, high = with_zero(low, high)
    scale = divide(high - low, qmax - qmin).clamp_min(SMALLEST_SCALE)
    return scale, (qmin - torch.round(low / scale)).clamp(float(qmin), float(qmax))


class NumberType(NamedTuple):
    """One choice of ``Format.type``.

    Attributes:
        levels: the kernels' name for the values that a code can take.
        bits: the widths that it comes in.
        zero_points: whether a grid may be asymmetric.
        limits: maps a width, and whether codes are signed, to the least and the greatest code.
        dtype: maps the same two to the type of the tensor that holds the codes.
        label: maps the same two to its name in a report.
        precision: maps a width to the width of an integer type that rounds typical values about as finely.
        scale_dtype: what a scale is stored as, and so rounded to in training.
        blocks: how scales are stored, for the types that fix their blocks and get their scales from a search.
    """

    levels: Levels
    bits: range
    zero_points: bool
    limits: Callable[[int, bool], tuple[int, int]]
    dtype: Callable[[int, bool], torch.dtype]
    label: Callable[[int, bool], str]
    precision: Callable[[int], int] = lambda bits: bits
    scale_dtype: torch.dtype = torch.float32
    blocks: Blocks | None = None

    @property
    def is_integer(self) -> bool:
        return self.levels == "int"

    def stored(self, scale: Tensor) -> Tensor:
        """Return ``scale`` as a file will hold it, with its own gradient."""
        if self.scale_dtype == torch.float32:
            return scale
        limits = torch.finfo(self.scale_dtype)
        rounded = scale.detach().clamp(limits.tiny, limits.max).to(self.scale_dtype).to(scale.dtype)
        return rounded + (scale - scale.detach())


def level_index(values: Tensor, levels: Levels) -> Tensor:
    """Number the levels outward from zero, so that the indices of two neighbouring ``values`` differ by one."""
    if levels not in FLOAT_LEVELS:
        return values
    # Each doubling holds the same number of levels, and so does the stretch below the least normal value.
    least, _, share = FLOAT_LEVELS[levels].spacing
    doublings = torch.frexp((values.abs() / least).clamp_min(1)).exponent - 1.0
    return values.sign() * (doublings + values.abs() / (least * doublings.exp2())) / share


def e2m1_codes(levels: Tensor) -> Tensor:
    """Return the four bits that stand for each of FP4's levels, with the sign as the highest."""
    levels = levels.float()
    places = torch.bucketize(levels.abs(), levels.new_tensor(E2M1), out_int32=True).to(torch.uint8)
    return places + 8 * levels.signbit().to(torch.uint8)


def e8m0_codes(scales: Tensor) -> Tensor:
    """Return the byte that stands for each power of two."""
    return (torch.frexp(scales.float()).exponent + 126).to(torch.uint8)


def exact_levels(matrix: Tensor, scales: Tensor, type: str) -> Tensor | None:
    """Return the levels of FP8 or FP4 that give exactly this matrix, if any do. Its rows have ``scales`` for blocks."""
    found, dtype = [], NUMBER_TYPES[type].dtype(8, True)
    for rows, scale in zip(matrix.split(_ROWS_AT_ONCE), scales.unsqueeze(2).split(_ROWS_AT_ONCE), strict=True):
        blocks = rows.float().unflatten(1, (scale.shape[1], -1))
        found.append((blocks / scale).nan_to_num_().to(dtype).flatten(1))
        levels = found[-1].float()
        is_level = type == "e4m3" or torch.isin(levels.abs(), levels.new_tensor(E2M1)).all()
        if not (is_level and torch.equal(levels.reshape(blocks.shape) * scale, blocks)):
            return None
    return torch.cat(found)


def float_dtype(levels: Levels) -> torch.dtype:
    """Return the type of PyTorch's that holds the codes of a float type with these levels."""
    return next(number.dtype(8, True) for number in NUMBER_TYPES.values() if number.levels == levels)


def _fp8(levels: Levels, dtype: torch.dtype, label: str) -> NumberType:
    mantissa_bits, _, largest = FLOAT_LEVELS[levels]
    return NumberType(
        levels=levels,
        bits=range(8, 9),
        zero_points=False,
        limits=lambda bits, signed: (-largest, largest),
        dtype=lambda bits, signed: dtype,
        label=lambda bits, signed: label,
        precision=lambda bits: mantissa_bits + 3,
    )


def _fp4(label: str, blocks: Blocks) -> NumberType:
    # PyTorch can't compute with FP4, so its codes are held in E4M3, which has every one of its levels.
    return _fp8("e2m1", torch.float8_e4m3fn, label)._replace(bits=range(4, 5), scale_dtype=torch.float16, blocks=blocks)


def _ggml(name: str, bits: int, blocks: Blocks) -> tuple[str, NumberType]:
    half, is_table = 2 ** (bits - 1), name.startswith("iq")
    # Some of ggml's dot products negate a code, so -128 is left out.
    limits = (-127, 113) if is_table else (0, 2 * half - 1) if blocks.shifts else (max(-half, -127), half - 1)
    return name, NumberType(
        levels="iq4" if is_table else "int",
        bits=range(bits, bits + 1),
        zero_points=blocks.shifts,
        limits=lambda bits, signed: limits,
        dtype=lambda bits, signed: torch.int8,
        label=lambda bits, signed: name.upper(),
        scale_dtype=torch.float16,
        blocks=blocks,
    )


GGML_TYPES = dict([
    _ggml("q8_0", 8, Blocks(32, 34)),
    _ggml("q6_k", 6, Blocks(16, 210, group=16, multipliers=(-128, 127))),
    _ggml("q5_1", 5, Blocks(32, 24, shifts=True)),
    _ggml("q5_0", 5, Blocks(32, 22)),
    _ggml("q5_k", 5, Blocks(32, 176, shifts=True, group=8, multipliers=(0, 63))),
    _ggml("q4_1", 4, Blocks(32, 20, shifts=True)),
    _ggml("q4_0", 4, Blocks(32, 18)),
    _ggml("q4_k", 4, Blocks(32, 144, shifts=True, group=8, multipliers=(0, 63))),
    _ggml("iq4_nl", 4, Blocks(32, 18)),
    _ggml("iq4_xs", 4, Blocks(32, 136, group=8, multipliers=(-32, 31))),
    _ggml("q3_k", 3, Blocks(16, 110, group=16, multipliers=(-32, 31))),
    _ggml("q2_k", 2, Blocks(16, 84, shifts=True, group=16, multipliers=(0, 15))),
])  # fmt: skip
FLOAT_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
"""The types of 16 bits in which a GGUF file can hold weights that are not quantized."""


NUMBER_TYPES = {
    "int": NumberType(
        levels="int",
        bits=range(2, 17),
        zero_points=True,
        limits=lambda bits, signed: (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1),
        dtype=lambda bits, signed: torch.int32 if bits > 8 else torch.int8 if signed else torch.uint8,
        label=lambda bits, signed: f"{'int' if signed else 'uint'}{bits}",
    ),
    "e4m3": _fp8("e4m3", torch.float8_e4m3fn, "FP8"),
    "mxfp4": _fp4("MXFP4", Blocks(32, 17, mantissa=0, signs=False)),
    "nvfp4": _fp4("NVFP4", Blocks(16, 9, mantissa=3, signs=False, tensor_scale=True)),
    **GGML_TYPES,
}
