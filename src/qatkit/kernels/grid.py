"""The one description of a quantization grid that every kernel takes."""

import functools
import itertools
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

Levels = str
"""Either "int", "iq4", or a key of ``FLOAT_LEVELS``."""
Rounding = Literal["even", "up", "away"]
Inside = Literal["code", "unrounded", "bounds", "all"]
_NUMBERS = (int, float)

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_EDGES = (-139.0, *((a + b) / 2 for a, b in itertools.pairwise(IQ4_LEVELS)), 125.0)
"""A value over one of these, up to the next, gets the level between them. Beyond the outer two it is off the grid."""


class FloatLevels(NamedTuple):
    """The values of a small floating-point type. Below ``least_normal`` they are evenly spaced down to zero."""

    mantissa_bits: int
    least_normal: float
    largest: int

    @property
    def spacing(self) -> tuple[float, float, float]:
        """Return ``(low, high, share)``: levels are ``share`` times a value's leading power of two apart.

        That power is first clamped to ``[low, high]``. Every backend rounds by these three numbers.
        """
        return self.least_normal, 2.0 ** (self.largest.bit_length() - 1), 2.0**-self.mantissa_bits


FLOAT_LEVELS = {"e4m3": FloatLevels(3, 2.0**-6, 448), "e2m1": FloatLevels(1, 1.0, 6)}
"""A row here is all that the reference, the CPU kernels and the GPU kernels need to round to a float type."""


class Grid(NamedTuple):
    """Where the levels lie, how ties fall and which elements pass a gradient::

        c = clamp(x, *clip)
        v = (c - shift) / scale * gain
        q = clamp(round(v), qmin - zero_point, qmax - zero_point)
        y = q * step + shift

    With the optional fields left out this is ONNX's QuantizeLinear followed by DequantizeLinear. Granularity is a
    shape: every tensor here has the shape of ``scale``, or one element, and broadcasts to ``x``.

    Attributes:
        rounding: ties go to the ``even`` level, ``up`` toward +inf or ``away`` from zero.
        inside: an element is inside if its rounded ``code`` needs no clamping, if the ``unrounded`` v needs none, if
            c lies within ``bounds``, or always (``all``). Only elements inside pass a gradient to x.
        clip: a fused ReLU or ReLU6. As in PyTorch, an element on either end passes no gradient.
        step: the distance between levels of y, where it is not ``scale``. A step of 1 yields the codes.
        levels: what v is rounded to: the integers (``int``), the values of a type in ``FLOAT_LEVELS``, or ggml's
            table of 16 (``iq4``), whose ties go down.
    """

    scale: Tensor
    zero_point: Tensor | None
    qmin: float | Tensor
    qmax: float | Tensor
    rounding: Rounding = "even"
    inside: Inside = "code"
    clip: tuple[float, float] | None = None
    shift: Tensor | None = None
    gain: Tensor | None = None
    step: Tensor | None = None
    bounds: tuple[Tensor, Tensor] | None = None
    levels: Levels = "int"

    @property
    def is_affine(self) -> bool:
        """Whether a scale, a zero point and two numbers describe the levels."""
        return (
            self.shift is None
            and self.gain is None
            and self.step is None
            and self.bounds is None
            and isinstance(self.qmin, _NUMBERS)
            and isinstance(self.qmax, _NUMBERS)
        )

    @property
    def output_step(self) -> Tensor:
        return self.scale if self.step is None else self.step

    def tensors(self) -> list[Tensor]:
        if self.is_affine:
            return [self.scale] if self.zero_point is None else [self.scale, self.zero_point]
        fields = (*self[:4], self.shift, self.gain, self.step, *(self.bounds or ()))
        return [field for field in fields if isinstance(field, Tensor)]

    def map(self, function: Any) -> "Grid":
        """Return the grid with ``function`` applied to each of its tensors."""
        changed = {name: function(field) for name, field in self._asdict().items() if isinstance(field, Tensor)}
        return self._replace(**changed, bounds=self.bounds and (function(self.bounds[0]), function(self.bounds[1])))


_NAMES = {"levels": ("int", "iq4", *FLOAT_LEVELS), "rounding": get_args(Rounding), "inside": get_args(Inside)}


def check_name(field: str, name: str) -> None:
    """Raise unless ``name`` is one of the choices for this field of a ``Grid``."""
    if name not in _NAMES[field]:
        raise ValueError(f"a grid's {field} must be one of {_NAMES[field]}, not {name!r}")


@functools.cache
def checked_rules(levels: Levels, rounding: Rounding, inside: Inside) -> tuple[int, ...]:
    """Return the index of each name among its choices. A fused kernel would not notice an unknown name by itself."""
    names = {"levels": levels, "rounding": rounding, "inside": inside}
    for field, name in names.items():
        check_name(field, name)
    return tuple(_NAMES[field].index(name) for field, name in names.items())


class Quantized(NamedTuple):
    """The outputs of one forward pass. ``mask`` and ``codes`` are for the backend that wrote them to read."""

    values: Tensor
    mask: Any = None
    codes: Tensor | None = None


RESIDUAL_UNIT, BELOW, ABOVE = 65000.0, -32767.0, 32767.0
"""The gradient of a learned scale needs each element's rounding error q − v. That is saved as an int16, multiplied by
``RESIDUAL_UNIT``, or as ``BELOW`` or ``ABOVE`` for a clipped element. Float32 knows v no better on an 8-bit grid."""


class Gradients(NamedTuple):
    """The outputs of one backward pass. The sums run over the elements that share a scale, and have its shape.

    Attributes:
        input: g where the element is inside, else 0.
        residual: Σ g·(q − v) over the elements inside, plus Σ g·q over the others.
        below: Σ g over the elements under the grid.
        above: Σ g over the elements over it.
    """

    input: Tensor
    residual: Tensor
    below: Tensor
    above: Tensor


class Codes:
    """Receives the one-byte codes of a result. ``fake_quantize`` fills it in the same pass, if the codes fit a byte.

    The codes give back every finite value exactly. A NaN comes back as the lowest level, but it has made the loss NaN
    by then.
    """

    __slots__ = ("backend", "data", "dtype", "grid", "steady")

    def __init__(self, *, steady: bool = False) -> None:
        """``steady`` promises that nothing will write to the grid's tensors, so that they need no copy."""
        self.data: Tensor | None = None
        self.steady = steady

    def fill(self, data: Tensor, grid: Grid, dtype: torch.dtype, backend: Any) -> None:
        if not self.steady:  # The scale may be a buffer that moves on before the last backward.
            zero = None if grid.zero_point is None else grid.zero_point.detach()
            grid = Grid(grid.scale.detach().clone(), zero, grid.qmin, grid.qmax)
        self.data, self.grid, self.dtype, self.backend = data, grid, dtype, backend

    def without_data(self) -> "Codes":
        """Return what turns the codes into values, for when something else holds them."""
        rest = Codes()
        rest.grid, rest.dtype, rest.backend = self.grid, self.dtype, self.backend
        return rest

    def values(self, data: Tensor) -> Tensor:
        return self.backend.dequantize(data, self.grid, self.dtype)


def fits_a_byte(grid: Grid) -> bool:
    return grid.is_affine and grid.levels == "int" and bool(grid.qmax - grid.qmin < 256)
