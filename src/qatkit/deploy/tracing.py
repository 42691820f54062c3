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

from qatkit.deploy import signature
from qatkit.deploy.rehearsal import Script
from qatkit.errors import QuantizationError, first_line
from qatkit.graph.calls import ROLES, Call, tensors_in
from qatkit.graph.engine import Engine
from qatkit.graph.inputs import Inputs
from qatkit.graph.plan import Site
from qatkit.graph.simulation import Clip, OnGrid, Simulation, Write, clamp
from qatkit.kernels import Grid

OPSET = 21
DOMAIN = "qatkit"


def marker(kind: str, inputs: tuple[Tensor, ...], shape: Any, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1
    )


class Cursor:
    """How far a run has got in the script."""

    def __init__(self, script: Script) -> None:
        self.script, self.activations, self.layers = script, 0, 0

    def next_activation(self, name: str) -> int:
        self._expect(name, [use.name for use in self.script.activations[self.activations : self.activations + 1]])
        self.activations += 1
        return self.activations - 1

    def next_layer(self, site: Site) -> int:
        self._expect(site.name, [use.site.name for use in self.script.layers[self.layers : self.layers + 1]])
        self.layers += 1
        return self.layers - 1

    def finish(self) -> None:
        left = [use.name for use in self.script.activations[self.activations :]]
        left += [use.site.name for use in self.script.layers[self.layers :]]
        if left:
            self._expect("the end", left)

    @staticmethod
    def _expect(found: str, expected: list[str]) -> None:
        if [found] != expected[:1]:
            raise QuantizationError(
                f"the model takes different paths on the same input: it reached {found} in place of "
                f"{expected[0] if expected else 'the end'}; make its forward deterministic in eval mode"
            )


class _Tracing(Simulation):
    def __init__(self, engine: Engine, cursor: Cursor) -> None:
        super().__init__(engine, training=False)
        self.cursor = cursor
        self.folded: list[Tensor] = []

    def report_unknown(self, name: str) -> None:
        pass

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        if not self.engine.quantizers[name].enabled:
            return OnGrid(clamp(x, clip, write), None)
        index = self.cursor.next_activation(name)
        y = marker("Activation", (x,), x.shape, use=index, reshaped=0)
        return OnGrid(x.copy_(y) if write == "must" else y, self.cursor.script.activations[index].grid)

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        if site.folded and any(call.args[0] is result for result in self.folded):
            return call.args[0]
        result = super().compute(site, call, grids)
        if site.fold is not None and self.engine.quantizers[site.weights[0] or ""].enabled:
            self.folded.append(result)
        return result

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        if not self.engine.quantizers[name].enabled:
            return weight
        return marker("Weight", (), weight.shape, use=self.cursor.next_layer(site), transposed=0)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind not in ROLES or not self.engine.quantizers[site.weights[0] or ""].enabled:
            return super().weighted(site, call, input_grid)
        roles, index = ROLES[site.kind], self.cursor.next_layer(site)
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
        if frozen.weight.groups.block is not None:
            # Blocked weights reach an integer kernel only as the right operand of a plain MatMul.
            y = x @ marker("Weight", (), (inputs, outputs), use=index, transposed=int(site.axis == 0))
        else:
            # Gemm, unlike MatMul, has an integer kernel that takes the bias, and reads a tied embedding as stored.
            rows = x if x.dim() == 2 else x.reshape(-1, inputs)
            if input_grid is not None and rows is not x:
                rows = marker("Activation", (rows,), rows.shape, use=self.cursor.activations - 1, reshaped=1)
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
