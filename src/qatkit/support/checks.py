"""Checks of arguments, with messages that say what is wanted."""

from collections.abc import Iterable
from typing import Any

from qatkit.support.errors import QuantizationError


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of an argument that may be one item or several. A string is one item."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def check_integer(owner: str, name: str, value: Any, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise QuantizationError(f"{owner}: {name} must be an integer {wanted}, not {value!r}")


def check_choice(owner: str, name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantizationError(f"{owner}: unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def check_bool(owner: str, name: str, value: Any, *, optional: bool = False) -> None:
    if not isinstance(value, bool) and not (optional and value is None):
        raise QuantizationError(f"{owner}: {name} must be True or False{', or None' * optional}, not {value!r}")


def check_number(owner: str, name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise QuantizationError(f"{owner}: {name} must be a number from {low} to {high}, not {value!r}")
