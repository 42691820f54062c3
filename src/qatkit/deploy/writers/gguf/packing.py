"""The bytes of ggml's blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import NUMBER_TYPES, e2m1_codes, e8m0_codes
from qatkit.kernels.grid import IQ4_LEVELS

Bytes = NDArray[Any]  # Of uint8.


class _Fields(NamedTuple):
    """A row for each of ggml's blocks: the codes, the two float16s, and the multipliers of those. All count from 0."""

    q: Bytes
    d: Bytes
    m: Bytes
    s: Bytes
    n: Bytes


def _pack(values: Bytes, bits: int, run: int) -> Bytes:
    """Pack the low ``bits`` of each value: ``run`` values go into the lowest bits of as many bytes, and so on up."""
    parts = (values & ((1 << bits) - 1)).reshape(len(values), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, 1)
    return np.bitwise_or.reduce(parts << shifts, 2).reshape(len(values), -1)


def _six_bits(f: _Fields) -> Bytes:
    first = [x[:, :4] | (x[:, 4:] >> 4 << 6) for x in (f.s, f.n)]
    return np.hstack([*first, (f.s[:, 4:] & 15) | (f.n[:, 4:] << 4)])


_LAYOUTS: dict[str, Callable[[_Fields], tuple[Bytes, ...]]] = {
    "q8_0": lambda f: (f.d, f.q ^ 128),
    "q4_0": lambda f: (f.d, _pack(f.q, 4, 16)),
    "q4_1": lambda f: (f.d, f.m, _pack(f.q, 4, 16)),
    "q5_0": lambda f: (f.d, _pack(f.q >> 4, 1, 1), _pack(f.q, 4, 16)),
    "q5_1": lambda f: (f.d, f.m, _pack(f.q >> 4, 1, 1), _pack(f.q, 4, 16)),
    "iq4_nl": lambda f: (f.d, _pack(f.q, 4, 16)),
    "iq4_xs": lambda f: (f.d, _pack(f.s >> 4, 2, 1), _pack(f.s, 4, 1), _pack(f.q, 4, 16)),
    "q2_k": lambda f: (f.s | (f.n << 4), _pack(f.q, 2, 32), f.d, f.m),
    "q3_k": lambda f: (_pack(f.q >> 2, 1, 32), _pack(f.q, 2, 32), _pack(f.s, 4, 8), _pack(f.s >> 4, 2, 4), f.d),
    "q4_k": lambda f: (f.d, f.m, _six_bits(f), _pack(f.q, 4, 32)),
    "q5_k": lambda f: (f.d, f.m, _six_bits(f), _pack(f.q >> 4, 1, 32), _pack(f.q, 4, 32)),
    "q6_k": lambda f: (_pack(f.q, 4, 64), _pack(f.q >> 4, 2, 32), f.s ^ 128, f.d),
}


def packed(weight: QuantizedTensor) -> Bytes:
    """Return a row of bytes for each output."""
    number, scales = NUMBER_TYPES[weight.type], weight.blocks
    blocks = number.blocks
    assert blocks is not None and scales is not None
    rows = weight.codes if weight.groups.axis else weight.codes.t()
    if weight.type == "mxfp4":  # Its scale is a byte, and no float16.
        codes, exponents = e2m1_codes(rows).numpy(force=True), e8m0_codes(scales.super_scales).numpy(force=True)
        parts = exponents.reshape(-1, 1), _pack(codes.reshape(-1, blocks.span), 4, 16)
        return np.hstack(parts).reshape(len(rows), -1)
    levels = rows.numpy(force=True)
    if number.levels == "iq4":
        places = np.zeros(256, np.uint8)
        places[list(IQ4_LEVELS)] = range(16)
        codes = places[levels.view(np.uint8)]
    else:
        codes = levels.view(np.uint8) + np.uint8(0 if blocks.shifts else 2 ** (weight.bits - 1))
    super_scales = scales.super_scales.numpy(force=True).reshape(-1, 1 + blocks.shifts)
    multipliers = np.zeros((len(super_scales), 1, 1), np.uint8)
    if scales.multipliers is not None:
        counted = scales.multipliers.numpy(force=True).astype(np.int16) - blocks.multipliers[0]
        multipliers = counted.astype(np.uint8).reshape(len(super_scales), blocks.group, -1)
    # A shift with multipliers is stored as what is taken off.
    d, m = (
        x.astype("<f2").view(np.uint8)
        for x in (super_scales[:, :1], super_scales[:, -1:] * (-1 if blocks.group > 1 else 1))
    )
    fields = _Fields(codes.reshape(-1, blocks.span), d, m, multipliers[..., 0], multipliers[..., -1])
    return np.hstack(_LAYOUTS[weight.type](fields)).reshape(len(levels), -1)
