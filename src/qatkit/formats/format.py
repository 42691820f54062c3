"""Number formats, as frozen data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

from qatkit.formats.blocks import SHARED_MANTISSA, Blocks
from qatkit.formats.ranges import RANGE_RULES, SEARCHED, RangeRule
from qatkit.formats.types import NUMBER_TYPES, NumberType
from qatkit.support.checks import check_bool, check_choice, check_integer, check_number
from qatkit.support.errors import QuantizationError

Granularity = Literal["tensor", "channel", "block", "token"]
Role = Literal["weight", "activation"]

_TOKEN_RULES = ("minmax", "abs_max")


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one tensor is quantized. Fields left at None take the usual value for a weight or an activation.

    Attributes:
        bits: the width of a code, 2 to 16.
        type: ``"int"``, or ``"e4m3"`` for FP8, which has 8 bits and is symmetric. For weights also ``"mxfp4"``,
            ``"nvfp4"`` or one of ggml's, such as ``"q4_k"``, each of which settles all other fields.
        granularity: one scale per ``"tensor"`` (the default for activations), per output ``"channel"`` (the default
            for weights), per ``"block"`` of ``block_size`` input channels, or per ``"token"``: each row along an
            activation's last axis, computed at run time. A convolution's input keeps one static scale.
        block_size: the length of a block. Giving it selects ``granularity="block"``.
        symmetric: whether the zero point is fixed at 0. Weights and tokens are symmetric by default; other
            activations are where the type, the target or the range rule needs it.
        range: the name of the rule that sets the range: ``"minmax"`` by default for weights and tokens,
            ``"moving_minmax"`` for other activations.
        decay: the weight of the past in the moving rules.
        window: how many steps ``"window_abs_max"`` looks back.
        short_scales: whether the scales of blocks are rounded to values that both bfloat16 and float16 hold. A target
            that stores them so turns this on.
    """

    bits: int = 8
    type: str = "int"
    granularity: Granularity | None = None
    block_size: int | None = None
    symmetric: bool | None = None
    range: str | None = None
    decay: float = 0.99
    window: int = 100
    short_scales: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_integer("Format", "bits", self.bits, 2, 16)
        check_integer("Format", "window", self.window, 1)
        if self.granularity is not None:
            check_choice("Format", "granularity", self.granularity, get_args(Granularity))
        if self.block_size is not None or self.granularity == "block":
            check_integer("Format", "block_size", self.block_size, 1)
            if self.granularity not in (None, "block"):
                raise QuantizationError(f"Format: block_size needs granularity='block', not {self.granularity!r}")
        check_bool("Format", "symmetric", self.symmetric, optional=True)
        check_bool("Format", "short_scales", self.short_scales)
        if self.range is not None:
            check_choice("Format", "range", self.range, RANGE_RULES)
            needed = RANGE_RULES[self.range].symmetric
            if needed is not None and self.symmetric not in (None, needed):
                raise QuantizationError(f"Format: range={self.range!r} needs symmetric={needed}")
        check_number("Format", "decay", self.decay, 0, 1)
        self._check_type()
        if self.granularity == "token" and self.range not in (None, *_TOKEN_RULES):
            raise QuantizationError(
                f"Format: a token's scale comes from that token alone, so range={self.range!r} does not apply; "
                "leave range out"
            )

    def _check_type(self) -> None:
        check_choice("Format", "type", self.type, NUMBER_TYPES)
        number, name = NUMBER_TYPES[self.type], f"type={self.type!r}"
        if number.blocks is not None:
            for field, value in _settled(number).items():
                if getattr(self, field) not in (value, getattr(Format, field)):
                    raise QuantizationError(f"Format: {name} has {field}={value!r}; leave {field} out")
            return
        if self.bits not in number.bits:
            raise QuantizationError(f"Format: {name} needs {in_words(number.bits)}, not {self.bits}")
        if not number.zero_points and self.symmetric is False:
            raise QuantizationError(f"Format: {name} has no zero point; leave symmetric out")
        if not number.zero_points and rule_of(self).symmetric is False:
            raise QuantizationError(
                f"Format: range={self.range!r} learns a zero point, and {name} has none; use range='learned'"
            )


def _settled(number: NumberType) -> dict[str, Any]:
    """Return the fields of a ``Format`` that a block type fixes."""
    assert number.blocks is not None
    blocks = {"granularity": "block", "block_size": number.blocks.size, "symmetric": not number.blocks.shifts}
    return {"bits": number.bits[0], **blocks, "range": "learned"}


def in_words(bits: range) -> str:
    return f"bits={bits[0]}" if len(bits) == 1 else f"bits from {bits[0]} to {bits[-1]}"


def type_of(format: Format) -> NumberType:
    return NUMBER_TYPES[format.type]


def is_searched(format: Format) -> bool:
    """Whether a search sets a weight's scales, which are kept as the file will hold them."""
    return type_of(format).blocks is not None or format.range in SEARCHED


def searched_type(format: Format, length: int) -> NumberType:
    """Return the number type of a searched weight. With a scale per channel, a block is a row of ``length``."""
    number, size = type_of(format), format.block_size or length
    if number.blocks is not None:
        return number
    rows, signs, shifts = format.block_size is None, format.range == "searched_signed", not format.symmetric
    stored_bytes = size * format.bits // 8 + 2 * (1 + shifts)
    blocks = Blocks(size, stored_bytes, shifts, mantissa=SHARED_MANTISSA, signs=signs, whole_rows=rows)
    limits, dtype = code_range(format, "weight"), number.dtype(format.bits, not shifts)
    bits = range(format.bits, format.bits + 1)
    return number._replace(bits=bits, limits=lambda *_: limits, dtype=lambda *_: dtype, blocks=blocks)


def rule_of(format: Format) -> RangeRule:
    return RANGE_RULES[format.range or "minmax"]


def is_dynamic(format: Format) -> bool:
    """Whether an activation in a resolved format gets its scales at run time."""
    return format.granularity == "token" or rule_of(format).dynamic


def resolve(format: Format, role: Role, *, symmetric_activations: bool = False) -> Format:
    """Return ``format`` with the defaults of its role filled in, or raise if it does not suit the role."""
    weight, token = role == "weight", format.granularity == "token"
    if type_of(format).blocks is not None:
        if not weight:
            raise QuantizationError(f"type={format.type!r} is for weights only; use activation=None")
        return dataclasses.replace(format, **_settled(type_of(format)))
    rule = format.range or ("minmax" if weight or token else "moving_minmax")
    granularity = format.granularity or ("block" if format.block_size else "channel" if weight else "tensor")
    usual = weight or token or not type_of(format).zero_points or symmetric_activations
    choices = (format.symmetric, RANGE_RULES[rule].symmetric, usual)
    symmetric = next(choice for choice in choices if choice is not None)
    if not weight and granularity not in ("tensor", "token"):
        raise QuantizationError(
            f"activations can't have a scale per {granularity}; use granularity='tensor' or 'token'"
        )
    if rule == "searched_affine" and granularity != "block":
        raise QuantizationError(f"range={rule!r} is for weights in blocks; give a block_size")
    if rule in SEARCHED and (not weight or granularity == "tensor"):
        raise QuantizationError(f"range={rule!r} is for weights with a scale per channel or block")
    if RANGE_RULES[rule].pairs and (not weight or granularity != "channel" or format.type != "int"):
        raise QuantizationError(f"range={rule!r} is for integer weights with a scale per channel")
    if RANGE_RULES[rule].pairs and format.bits != 8:  # Fewer can't overflow, and more have other kernels.
        rule = "minmax"
    if weight and token:
        raise QuantizationError("weights can't have a scale per token; use granularity='channel'")
    if weight and RANGE_RULES[rule].fixed:
        raise QuantizationError(f"range={rule!r} is that function's fixed range, so it is for activations only")
    if RANGE_RULES[rule].fixed and not type_of(format).is_integer:
        raise QuantizationError(f"range={rule!r} fixes a grid of integers, and type={format.type!r} has none")
    if weight and RANGE_RULES[rule].search:
        raise QuantizationError(f"range={rule!r} searches calibration data, so it is for activations only")
    return dataclasses.replace(format, granularity=granularity, symmetric=symmetric, range=rule)


def code_range(format: Format, role: Role) -> tuple[int, int]:
    """Return the least and the greatest code of a resolved format."""
    low, high = type_of(format).limits(format.bits, bool(format.symmetric))
    # 8-bit weights leave out -128, so that a negative batch-norm gamma can be folded by flipping their signs.
    narrow = role == "weight" and format.symmetric and format.bits >= 8 and not rule_of(format).full_range
    return -high if narrow else low, high
