"""Number formats, as frozen data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

from qatkit.errors import QuantizationError
from qatkit.quantizers.ranges import RANGE_RULES

Granularity = Literal["tensor", "channel", "block"]
Role = Literal["weight", "activation"]


def check_integer(owner: str, name: str, value: Any, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise QuantizationError(f"{owner}: {name} must be an integer {wanted}, not {value!r}")


def check_choice(owner: str, name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantizationError(f"{owner}: unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one tensor is quantized. Fields left at None take the usual value for a weight or an activation.

    Attributes:
        bits: the width of a code, 2 to 16.
        granularity: one scale per ``"tensor"`` (the default for activations), per output ``"channel"`` (the default
            for weights), or per ``"block"`` of ``block_size`` input channels.
        block_size: the length of a block. Giving it selects ``granularity="block"``.
        symmetric: whether the zero point is fixed at 0. Weights are symmetric by default; activations are where the
            target or the range rule needs it.
        range: the name of the rule that sets the range: ``"minmax"`` by default for weights, ``"moving_minmax"`` for
            activations.
        decay: the weight of the past in the moving rules.
        window: how many steps ``"window_abs_max"`` looks back.
    """

    bits: int = 8
    granularity: Granularity | None = None
    block_size: int | None = None
    symmetric: bool | None = None
    range: str | None = None
    decay: float = 0.99
    window: int = 100

    def __post_init__(self) -> None:
        check_integer("Format", "bits", self.bits, 2, 16)
        check_integer("Format", "window", self.window, 1)
        if self.granularity is not None:
            check_choice("Format", "granularity", self.granularity, get_args(Granularity))
        if self.block_size is not None or self.granularity == "block":
            check_integer("Format", "block_size", self.block_size, 1)
            if self.granularity not in (None, "block"):
                raise QuantizationError(f"Format: block_size needs granularity='block', not {self.granularity!r}")
        if self.symmetric is not None and not isinstance(self.symmetric, bool):
            raise QuantizationError(f"Format: symmetric must be True, False or None, not {self.symmetric!r}")
        if self.range is not None:
            check_choice("Format", "range", self.range, RANGE_RULES)
            needed = RANGE_RULES[self.range].symmetric
            if needed is not None and self.symmetric not in (None, needed):
                raise QuantizationError(f"Format: range={self.range!r} needs symmetric={needed}")
        if isinstance(self.decay, bool) or not isinstance(self.decay, int | float) or not 0 <= self.decay <= 1:
            raise QuantizationError(f"Format: decay must be a number from 0 to 1, not {self.decay!r}")


def resolve(format: Format, role: Role, *, symmetric_activations: bool = False) -> Format:
    """Return ``format`` with the defaults of its role filled in, or raise if it does not suit the role."""
    weight = role == "weight"
    rule = format.range or ("minmax" if weight else "moving_minmax")
    granularity = format.granularity or ("block" if format.block_size else "channel" if weight else "tensor")
    choices = (format.symmetric, RANGE_RULES[rule].symmetric, weight or symmetric_activations)
    symmetric = next(choice for choice in choices if choice is not None)
    if not weight and granularity != "tensor":
        raise QuantizationError(f"activations can't have a scale per {granularity}; use granularity='tensor'")
    if weight and RANGE_RULES[rule].search:
        raise QuantizationError(f"range={rule!r} searches calibration data, so it is for activations only")
    return dataclasses.replace(format, granularity=granularity, symmetric=symmetric, range=rule)


def code_range(format: Format, role: Role) -> tuple[int, int]:
    """Return the least and the greatest code of a resolved format."""
    if not format.symmetric:
        return 0, 2**format.bits - 1
    top = 2 ** (format.bits - 1) - 1
    # 8-bit weights leave out -128, so that a negative batch-norm gamma can be folded by flipping their signs.
    narrow = role == "weight" and format.bits >= 8 and not RANGE_RULES[format.range or ""].full_range
    return -top if narrow else -top - 1, top
