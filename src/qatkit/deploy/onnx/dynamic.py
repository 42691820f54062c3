"""Activations whose scales the file computes at run time, and the integer product of those with a scale per token.

The arithmetic is that of ``fit_grid`` and the kernels, step for step, so that the file rounds as the model does.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qatkit.deploy.onnx.builder import FP8, Builder
from qatkit.deploy.script import Activation, Tap
from qatkit.formats.ranges import SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.kernels.codes import fits_a_byte
from qatkit.passes.freezing import FrozenWeight, centered_codes

_MIDDLE = 128  # The byte that stores a symmetric grid's zero.


class _Rounded(NamedTuple):
    """``ratio`` is x / scale, and ``steps`` is that rounded: the codes less the zero point."""

    name: str
    scale: ir.Value
    zero_point: ir.Value | None
    ratio: ir.Value
    steps: ir.Value


def has_integer_product(grid: Grid, weight: FrozenWeight) -> bool:
    """Whether bytes hold both operands, and int32 their sums. ``weight`` has a row for each output."""
    if not fits_a_byte(grid) or weight.bits > 8 or weight.is_fp8:
        return False
    return int(centered_codes(weight).abs().sum(1).max()) * 255 < 2**31


class DynamicWriter:
    """Writes the nodes. Layers that share an input share them too; the ones that nothing reads are dropped later."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.emit = builder, builder.emit
        self.by_input: dict[tuple[ir.Value, str], _Rounded] = {}
        self.by_result: dict[ir.Value, _Rounded] = {}
        self.as_bytes: dict[ir.Value, ir.Value] = {}

    def number(self, value: Any, dtype: Any = np.float32) -> ir.Value:
        return self.builder.constant("number", np.array(value, dtype))

    def values(self, use: Activation, x: Any) -> tuple[ir.Value, Tap]:
        """Return ``x`` on its grid."""
        if (x, use.name) not in self.by_input:
            self.by_input[x, use.name] = self._quantize(use, x)
        found = self.by_input[x, use.name]
        result = self.emit("Mul", f"{use.name}.values", found.steps, found.scale)
        self.by_result[result] = found
        return result, _tap(found.steps, ir.DataType.FLOAT, 0, found)

    def _quantize(self, use: Activation, x: ir.Value) -> _Rounded:
        def op(kind: str, *inputs: ir.Value | None) -> ir.Value:
            return self.emit(kind, f"{use.name}.{kind.lower()}", *inputs)

        grid, nought, smallest = use.grid, self.number(0), self.number(SMALLEST_SCALE)
        axes = self.number([-1], np.int64) if use.form == "token" else None
        low, high, top = op("ReduceMin", x, axes), op("ReduceMax", x, axes), self.number(grid.qmax)
        if grid.zero_point is None:
            span = op("Max", op("Neg", low), high)
        else:
            low = op("Min", low, nought)
            span = op("Sub", op("Max", high, nought), low)
        scale = op("Max", op("Div", span, top), smallest)
        ratio = op("Div", x, scale)
        if grid.rounding == "e4m3":
            unit = self.number(1), self.number(0, FP8.numpy())
            return _Rounded(
                use.name, scale, None, ratio, op("DequantizeLinear", op("QuantizeLinear", ratio, *unit), *unit)
            )
        if grid.zero_point is None:
            return _Rounded(use.name, scale, None, ratio, op("Round", ratio))
        # The lowest value has code 0 by construction, but the highest can round up past the last one.
        zero = op("Neg", op("Round", op("Div", low, scale)))
        return _Rounded(use.name, scale, zero, ratio, op("Min", op("Round", ratio), op("Sub", top, zero)))

    def product(
        self, x: ir.Value, weight: FrozenWeight, columns: ir.Value, scale: ir.Value, zero: ir.Value | None
    ) -> tuple[ir.Value, Tap]:
        """Return the product of a result of ``values`` and a weight, whose codes are ``columns``."""
        found, name = self.by_result[x], f"{weight.name}.product"
        symmetric = found.zero_point is None
        offset = self.number(_MIDDLE if symmetric else 0, np.uint8)
        if found.steps not in self.as_bytes:
            source = found.ratio if symmetric else self.emit("Add", f"{found.name}.add", found.steps, found.zero_point)
            self.as_bytes[found.steps] = self.emit(
                "QuantizeLinear", f"{found.name}.codes", source, self.number(1), offset
            )
        codes = self.as_bytes[found.steps]
        sums = self.emit("MatMulInteger", name, codes, columns, offset, zero)
        if symmetric:
            tap = _tap(codes, ir.DataType.UINT8, _MIDDLE, found)
        else:
            # The kernel takes one zero point for all rows, so each row's share comes off afterwards.
            totals = self.builder.constant(f"{weight.name}.totals", centered_codes(weight).sum(1).int())
            zeros = self.emit("Cast", name, found.zero_point, to=int(ir.DataType.INT32))
            sums = self.emit("Sub", name, sums, self.emit("Mul", name, zeros, totals))
            tap = _tap(found.steps, ir.DataType.FLOAT, 0, found)
        floats = self.emit("Cast", name, sums, to=int(ir.DataType.FLOAT))
        return self.emit("Mul", name, self.emit("Mul", name, floats, found.scale), scale), tap


def _tap(codes: ir.Value, dtype: ir.DataType, zero_point: int, found: _Rounded) -> Tap:
    return Tap(codes.name or "", int(dtype), zero_point, found.scale.name)
