"""Checks of arguments, with messages that say what is wanted."""

from typing import Any

from qatkit.errors import QuantizationError


def check_integer(owner: str, name: str, value: Any, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise QuantizationError(f"{owner}: {name} must be an integer {wanted}, not {value!r}")


def check_choice(owner: str, name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantizationError(f"{owner}: unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")
