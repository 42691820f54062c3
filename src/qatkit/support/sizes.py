"""Numbers of bytes, as people write them."""

import re

from qatkit.support.errors import QuantizationError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def as_bytes(option: str, text: str) -> int:
    """Read bytes, or a size with a unit. ``GB`` is 10⁹ bytes, and ``GiB`` is 2³⁰."""
    if found := _SIZE.fullmatch(text.strip()):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        if 1 <= (size := float(found[1]) * (1024 if found[3] else 1000) ** power) < 2**63:
            return int(size)
    raise QuantizationError(f"{option}: {text!r} is no size; give one such as 500MB, 4.5GB or 4GiB")


def rough_bytes(size: float) -> str:
    """Write a size that is only an estimate."""
    return f"{size / 1e9:,.1f} GB" if size >= 999e6 else f"{size / 1e6:.3g} MB"
