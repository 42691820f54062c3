"""The trace of a frozen model for ONNX, with a marker node wherever Q/DQ or an integer initializer will go."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy.freeze import hand_placed
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.onnx.builder import OnnxDialect
from qatkit.deploy.writers.onnx.rewrites import FOR_QNN, REWRITES, spelled_out_attention
from qatkit.deploy.writers.tracing import Lowering
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.kernels.grid import fits_a_byte
from qatkit.recording.calls import ATTENTION, ROLES, Call
from qatkit.support.torch_internals import assume

OPSET = 21
DOMAIN = "qatkit"
USE_ATTRIBUTES = ("use", "input")


class UseIndex(int):
    """An index into a frozen model's uses. It is the one argument in which a block's repeats may differ from it."""


def marker(kind: str, inputs: tuple[Tensor, ...], shape: Any, dtype: Any = torch.float32, **attributes: int) -> Tensor:
    numbers: dict[str, Any] = {name: UseIndex(n) if name in USE_ATTRIBUTES else n for name, n in attributes.items()}
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", inputs, numbers, dtype=dtype, shape=shape, version=1)


def _has_integer_product(grid: Grid, weight: QuantizedTensor, axis: int) -> bool:
    """Whether bytes hold both operands, and int32 their sums. ``axis`` counts the weight's outputs."""
    if not fits_a_byte(grid) or weight.bits > 8 or not weight.is_integer:
        return False
    return int(weight.centered().abs().sum(1 - axis).max()) * 255 < 2**31


class OnnxMarkers(Lowering):
    """An ``Activation`` marker becomes Q/DQ. An ``inner`` one is within its limits already, and is not verified.

    Attributes:
        tokens: for an activation with a scale per token: its values, if it is among ``own_grids``; or else what rounds
            to its codes less the zero point, and its grid.
    """

    def __init__(self, frozen: FrozenModel, dialect: OnnxDialect) -> None:
        super().__init__(frozen)
        self.tokens: dict[int, tuple[Tensor, ...]] = {}
        self.hand_placed: list[Tensor] = []
        self.rewrites = REWRITES | ({F.scaled_dot_product_attention: spelled_out_attention} if dialect.fuses else {})
        self.rewrites |= FOR_QNN if dialect.is_qnn else {}
        # Worked out now, since tensors have no values during the trace.
        attends = dialect.fuses and any(kinds & {ATTENTION, "softmax"} for kinds in frozen.readers.values())
        self.integer_products = {
            index
            for index, layer in self.layers.items()
            if dialect.computes_on_codes and (input := self.activations.get(index - 1))
            if input.per_token or (attends and input.constant and layer.site.integer_bias)
            if layer.weight.codes.dim() == 2 and _has_integer_product(input.grid, layer.weight, layer.site.axis)
        }
        # One marker in the place of ten ops halves the time that a transformer takes to export.
        self.own_grids = {
            index
            for index, use in self.activations.items()
            if use.per_token and use.grid.zero_point is None and fits_a_byte(use.grid)
        }
        self.one_scale = {index for index, use in self.activations.items() if hand_placed.has_one_scale(use.grid)}

    def activation(self, index: int, x: Tensor, grid: Grid) -> Tensor:
        use = self.activations[index]
        if use.constant:
            return marker("Activation", (x,), x.shape, use=index, inner=0)
        if index in self.own_grids:
            self.tokens[index] = (y := marker("Tokens", (x,), x.shape, use=index),)
            return y
        if grid.levels != "int":
            y = marker("Activation", (x / grid.scale, torch.tensor(1.0)), x.shape, use=index, inner=1) * grid.scale
        elif use.per_token:
            ratio, zero = x / grid.scale, grid.zero_point
            # The lowest value has the lowest code by construction, but the highest can round up past the last one.
            steps = ratio.round() if zero is None else torch.minimum(ratio.round(), grid.qmax - zero)
            self.tokens[index] = () if zero is None else (steps, grid.scale, zero)
            y = steps * grid.scale
        elif index in self.one_scale:
            step = grid.output_step.squeeze().clamp_min(SMALLEST_SCALE)
            inside = (x if grid.shift is None else x - grid.shift.reshape(())).clamp(grid.qmin * step, grid.qmax * step)
            y = marker("Activation", (inside, step), x.shape, use=index, inner=1)
            y = y if grid.shift is None else y + grid.shift.reshape(())
        else:
            y = super().activation(index, x, grid)
        return marker("Tap", (y,), x.shape, use=index)

    def activation_at(self, node: Any) -> int | None:
        is_marker = node.kwargs.get("domain") == DOMAIN and node.args[1] == "Activation"
        return node.kwargs["attr_ints"][node.kwargs["attr_keys"].index("use")] if is_marker else None

    def weight(self, index: int, transposed: bool = False) -> Tensor:
        shape = self.layers[index].weight.codes.shape
        weight = marker("Weight", (), shape[::-1] if transposed else shape, use=index, transposed=int(transposed))
        self.hand_placed += [weight] * (self.layers[index].hand_placed)
        return weight

    def layer(self, index: int, call: Call, input: int | None) -> Any:
        layer, roles = self.layers[index], ROLES[call.kind]
        x, bias, shape, axis = call.get(roles.input), call.get(roles.bias), layer.weight.codes.shape, layer.site.axis
        if call.kind == "embedding" and not x.dim():  # ONNX Runtime takes the scale of a lone row for a tensor's.
            return marker("Lookup", (x.unsqueeze(0),), (1, shape[1]), use=index).squeeze(0)
        if call.kind == "embedding":
            return marker("Lookup", (x,), (*x.shape, shape[1]), use=index)
        if layer.own_bias:
            bias = None if layer.bias is None else marker("Bias", (), layer.bias.shape, use=index)
        if call.kind.startswith("conv"):
            return call.run_on(x, self.weight(index), bias)
        outputs, inputs = shape[axis], shape[1 - axis]
        assume(x.shape[-1] == inputs)
        if layer.weight.groups.block is not None:
            # Blocked weights reach an integer kernel only as the right operand of a plain MatMul.
            y = x @ self.weight(index, transposed=axis == 0)
        elif input is not None and index in self.integer_products and input not in self.tokens and x.dim() > 2:
            # A transformer would otherwise spend a tenth of its time on reshaping for Gemm.
            y, bias = marker("Product", (x,), (*x.shape[:-1], outputs), use=index), None
        elif input in self.tokens and index in self.integer_products:
            y = marker("TokenProduct", self.tokens[input], (*x.shape[:-1], outputs), use=index, input=input)
        elif input is not None and self.activations[input].per_token:
            y = x @ self.weight(index, transposed=axis == 1).t()
        else:
            # Gemm, unlike MatMul, has an integer kernel that takes the bias, and reads a tied embedding as stored.
            rows = x if x.dim() == 2 else x.reshape(-1, inputs)
            if input is not None and self.activations[input].constant and rows is not x:
                rows = marker("Activation", (rows,), rows.shape, use=input, inner=1)
            weight = self.weight(index, transposed=axis == 1)
            y, bias = (F.linear(rows, weight, bias), None) if layer.own_bias else (F.linear(rows, weight), bias)
            y = y if rows is x else y.reshape(*x.shape[:-1], outputs)
        alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
        y = y if alpha == 1 else y * alpha
        return y if bias is None else y + (bias if beta == 1 else bias * beta)

    def result(self, index: int, y: Tensor) -> Tensor:
        return marker("Probe", (y,), y.shape, use=index)

    def op(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if call.func is F.linear and any(weight is call.get(ROLES["linear"].weight) for weight in self.hand_placed):
            # Only a Gemm on a matrix, and without a float bias, has an integer kernel.
            x, weight, bias = map(call.get, ROLES["linear"])
            y = F.linear(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)
            return y if bias is None else y + bias
        call.func = self.rewrites.get(call.func, call.func)
        return run(call)
