"""Trace the model to ONNX, with a marker node wherever the script has an activation or a weight."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit import kernels
from qatkit.deploy import placed, signature
from qatkit.deploy.onnx.rewrites import REWRITES
from qatkit.deploy.script import Cursor, Script, ScriptedRun
from qatkit.errors import QuantizationError, first_line
from qatkit.kernels import Grid, reference
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call, tensors_in
from qatkit.recording.frames import Frame
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Write, clamp

OPSET = 21
DOMAIN = "qatkit"


def marker(kind: str, inputs: tuple[Tensor, ...], shape: Any, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1
    )


class _Tracing(ScriptedRun):
    def __init__(self, engine: Engine, cursor: Cursor) -> None:
        super().__init__(engine)
        self.cursor = cursor
        self.folded: list[Tensor] = []
        self.placed_weights: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is kernels.min_max:
            return placed.trace_min_max(*args)
        if func is F.linear and any(args[1] is weight for weight in self.placed_weights if len(args) > 1):
            # Only a Gemm on a matrix, and without a float bias, has an integer kernel.
            call = Call(func, "linear", args, kwargs or {})
            y, bias = F.linear(args[0].reshape(-1, args[0].shape[-1]), args[1]), call.get(ROLES["linear"].bias)
            y = y.reshape(*args[0].shape[:-1], -1)
            return y if bias is None else y + bias
        return super().__torch_function__(func, types, args, kwargs)

    def run_op(self, frame: Frame, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return super().run_op(frame, REWRITES.get(func, func), kind, args, kwargs)

    def placed(self, x: Tensor, grid: Grid) -> Tensor:
        name, is_weight = self.cursor.next_placed()
        if not is_weight:
            return self.mark(self.cursor.next_activation(name), x, grid)
        index = self.cursor.next_layer(name)
        if not all(isinstance(size, int) for size in x.shape):  # A slice of a table, as long as the sequence.
            return reference.quantize(x, grid).values
        self.placed_weights.append(marker("Weight", (), x.shape, use=index, transposed=0))
        return self.placed_weights[-1]

    def mark(self, index: int, x: Tensor, grid: Grid) -> Tensor:
        use = self.cursor.script.activations[index]
        if use.form == "static":
            return marker("Activation", (x,), x.shape, use=index, reshaped=0)
        y = placed.trace_quantize_linear(x, grid) if use.form == "computed" else reference.quantize(x, grid).values
        return marker("Tap", (y,), x.shape, use=index)

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        quantizer = self.engine.quantizers[name]
        if not quantizer.enabled:
            return OnGrid(clamp(x, clip, write), None)
        index = self.cursor.next_activation(name)
        _, grid, _, form = self.cursor.script.activations[index]
        if form in ("token", "tensor"):
            y = marker("Dynamic", (x,), x.shape, use=index)
        else:
            if quantizer._follows:
                with self.outside_sites():
                    grid = quantizer._grid(x)
            y = self.mark(index, x, grid)
        return OnGrid(x.copy_(y) if write == "must" else y, grid)

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        if site.folded and any(call.args[0] is result for result in self.folded):
            return call.args[0]
        result = super().compute(site, call, grids)
        if site.fold is not None and self.engine.quantizers[site.weight].enabled:
            self.folded.append(result)
        return result

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        if not self.engine.quantizers[name].enabled:
            return weight
        return marker("Weight", (), weight.shape, use=self.cursor.next_layer(site.name), transposed=0)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind not in ROLES or not self.engine.quantizers[site.weight].enabled:
            return super().weighted(site, call, input_grid)
        roles, index = ROLES[site.kind], self.cursor.next_layer(site.name)
        _, frozen, own_bias = self.cursor.script.layers[index]
        x, shape, bias = call.get(roles.input), frozen.weight.codes.shape, call.get(roles.bias)
        if site.kind == "embedding":
            return marker("Lookup", (x,), (*x.shape, shape[1]), use=index)
        if own_bias:
            bias = None if frozen.bias is None else marker("Bias", (), frozen.bias.shape, use=index)
        if site.kind.startswith("conv"):
            call.set(roles.weight, marker("Weight", (), shape, use=index, transposed=0))
            call.set(roles.bias, bias)  # type: ignore[arg-type]
            return call.run()
        outputs, inputs = shape[site.axis], shape[1 - site.axis]
        torch._check(x.shape[-1] == inputs)
        activation = self.cursor.activations - 1
        form = None if input_grid is None else self.cursor.script.activations[activation].form
        if frozen.weight.groups.block is not None:
            # Blocked weights reach an integer kernel only as the right operand of a plain MatMul.
            y = x @ marker("Weight", (), (inputs, outputs), use=index, transposed=int(site.axis == 0))
        elif form == "token":
            y = marker("TokenProduct", (x,), (*x.shape[:-1], outputs), use=index, activation=activation)
        else:
            # Gemm, unlike MatMul, has an integer kernel that takes the bias, and reads a tied embedding as stored.
            rows = x if x.dim() == 2 else x.reshape(-1, inputs)
            if form == "static" and rows is not x:
                rows = marker("Activation", (rows,), rows.shape, use=activation, reshaped=1)
            weight = marker("Weight", (), (outputs, inputs), use=index, transposed=site.axis)
            y, bias = (F.linear(rows, weight, bias), None) if own_bias else (F.linear(rows, weight), bias)
            y = y if rows is x else y.reshape(*x.shape[:-1], outputs)
        alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
        y = y if alpha == 1 else y * alpha
        return y if bias is None else y + (bias if beta == 1 else bias * beta)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.rebuild = lambda tensors: signature.with_tensors(example, tensors)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # The copies keep a model that overwrites its arguments from making them outputs.
        return tuple(tensors_in(self.rebuild([tensor.clone() for tensor in tensors]).call(self.model)))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's notes on its own internals, and the partial graph that it prints when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def trace(model: nn.Module, engine: Engine, example: Inputs, axes: list[signature.Axes], script: Script) -> Any:
    """Return the ``ExportedProgram`` of ``model`` with markers."""
    cursor = Cursor(script)
    try:
        with _quietly(), engine.running(lambda e, _: _Tracing(e, cursor)):
            # Strict mode drops sites without a word.
            flat, tensors = _Flat(model, example).eval(), tuple(example.copied().tensors())
            program = torch.export.export(flat, tensors, dynamic_shapes=(tuple(axes),), strict=False)
    except QuantizationError:
        raise
    except Exception as error:
        if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
            raise QuantizationError(
                "the model branches on the values of a tensor, and the file would hold only the example's branch; "
                f"compute both and use torch.where, or export each branch by itself ({first_line(error)})"
            ) from error
        raise QuantizationError(f"torch.export could not trace the model ({first_line(error)})") from error
    cursor.finish()
    return program


def to_onnx(program: Any, inputs: list[str], outputs: list[str]) -> ir.Model:
    try:
        with _quietly():
            exported = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, opset_version=OPSET, dynamo=True, verbose=False
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model uses an op that has no ONNX form ({first_line(cause)})") from error
    assert exported is not None
    return exported.model
