"""A recurrent layer as a WHILE op, in place of a call that the converter passes through unread.

LiteRT's own LSTM op keeps its state between runs, and there is none for a GRU. Importing this needs litert-torch.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from litert_converter.mlir import ir
from litert_converter.mlir.dialects import stablehlo
from litert_torch.backend import lowerings
from torch import Tensor

from qatkit.deploy.runtimes.tflite_file import TfliteFile
from qatkit.deploy.writers.litert.widening import on_grid
from qatkit.deploy.writers.program.recurrent import Matrix, step

_PREFIX = "loop "
_TOP_CODE = 2**15 - 1


@torch.library.custom_op("qatkit::loop", mutates_args=())
def _loop(name: str, rows: Tensor, state: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
    raise NotImplementedError("it is only traced")


@_loop.register_fake
def _(name: str, rows: Tensor, state: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
    return [rows.new_empty(len(rows), state[0].shape[1]), *(rows.new_empty(part.shape) for part in state)]


@lowerings.lower(torch.ops.qatkit.loop)
def _(context: Any, name: str, rows: Any, state: list[Any], constants: list[Any]) -> Any:
    types = [ir.RankedTensorType.get(y.shape, ir.F32Type.get()) for y in context.node.meta["val"]]
    return list(stablehlo.CustomCallOp(types, [rows, *state, *constants], name).results)


def loop(kind: str, matrices: list[Matrix], x: Tensor, state: list[Tensor], backward: bool) -> Sequence[Tensor]:
    constants = [tensor for matrix in matrices for tensor in matrix]
    y, *last = _loop(f"{_PREFIX}{kind} {int(backward)}", x.flatten(0, 1), state, constants)
    return y.unflatten(0, x.shape[:2]), *last


@dataclass
class _Value:
    """A tensor of the subgraph that ``file`` is at, with as many of a tensor's methods as a step needs."""

    file: TfliteFile
    index: int

    @property
    def shape(self) -> list[int]:
        return list(self.file.graph.tensors[self.index].shape)

    def op(self, name: str, *others: Any, options: Any = None, **result: Any) -> "_Value":
        """Add an op that takes this, and other values or arrays. Its result has this shape, unless that is given."""
        file = self.file
        operands = [x.index if isinstance(x, _Value) else file.new_constant("", x) for x in (self, *others)]
        result.setdefault("shape", self.shape)
        index = file.new_tensor("", **result)
        file.graph.operators.append(file.new_op(name, operands, [index], options))
        return _Value(file, index)

    def __add__(self, other: Any) -> "_Value":
        return self.op("ADD", other, options=schema.AddOptionsT(), type=self.file.type(self.index))

    def __sub__(self, other: Any) -> "_Value":
        return self.op("SUB", other, options=schema.SubOptionsT())

    def __mul__(self, other: Any) -> "_Value":
        return self.op("MUL", other, options=schema.MulOptionsT())

    sigmoid, tanh, relu = (
        functools.partialmethod(op, "LOGISTIC"),
        functools.partialmethod(op, "TANH"),
        functools.partialmethod(op, "RELU"),
    )

    def chunk(self, count: int, axis: int) -> list["_Value"]:
        file, (rows, width) = self.file, self.shape
        parts = [file.new_tensor("", (rows, width // count)) for _ in range(count)]
        operands = [file.new_constant("", np.array(axis, np.int32)), self.index]
        file.graph.operators.append(file.new_op("SPLIT", operands, parts, schema.SplitOptionsT(count)))
        return [_Value(file, index) for index in parts]


def _integers(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int32)


def _layer(matrix: Matrix, x: _Value) -> _Value:
    """Codes meet 16 bits of each row of ``x``. Making floats of them would take a microcontroller's memory."""
    file, shape, options = x.file, (x.shape[0], len(matrix.values)), schema.FullyConnectedOptionsT()
    if matrix.values.dtype == np.float32:
        return x.op("FULLY_CONNECTED", matrix.values, matrix.bias, options=options, shape=shape)
    peaks = x.op("ABS").op("REDUCE_MAX", _integers(1), options=schema.ReducerOptionsT(True), shape=(shape[0], 1))
    peaks += np.array([1e-20], np.float32)
    ratios = x.op("DIV", peaks, options=schema.DivOptionsT())
    codes = ratios.op("QUANTIZE", type="int16", quantization=on_grid(1 / _TOP_CODE))
    weight = _Value(file, file.new_constant("", matrix.values, on_grid(1)))
    grid = on_grid(max(np.abs(matrix.values.astype(int)).sum(1).max(), 1) / _TOP_CODE)  # No sum can be greater.
    sums = codes.op(
        "FULLY_CONNECTED", weight, _Value(file, -1), options=options, shape=shape, type="int16", quantization=grid
    )
    return sums.op("DEQUANTIZE") * peaks * matrix.scale + matrix.bias


def write_loops(file: TfliteFile) -> None:
    """Replace the calls. Those of one cell share their subgraphs."""
    ops, file.graph.operators, written = file.graph.operators, [], dict[Any, Any]()
    for op in ops:
        name = getattr(op.builtinOptions2, "callTargetName", b"").decode()
        if name.startswith(_PREFIX):
            _, kind, direction = name.split()
            op = _while(file, op, kind, direction, written)
        file.graph.operators.append(op)


def _while(file: TfliteFile, call: Any, kind: str, direction: str, written: dict[Any, Any]) -> Any:
    """The loop carries the results so far, the input, the state, and the corner of the next step's rows."""
    given, constants = call.inputs[: len(call.outputs)], call.inputs[len(call.outputs) :]
    shapes = [_Value(file, index).shape for index in (call.outputs[0], *given)]
    length, batch = shapes[1][0], shapes[2][0]
    start, end, stride = (length - batch, -batch, -batch) if int(direction) else (0, length, batch)
    if (key := (kind, direction, str(shapes), *constants)) not in written:
        matrices = [Matrix(*map(file.values, constants[at : at + 3])) for at in range(0, len(constants), 3)]
        main, written[key] = file.graph, schema.WhileOptionsT(len(file.model.subgraphs), len(file.model.subgraphs) + 1)
        corner = _begin_subgraph(file, shapes)[-1]
        row = corner.op("SLICE", _integers(0), _integers(1), shape=[1], type="int32")
        file.graph.outputs = [row.op("NOT_EQUAL", _integers(end), type="bool").index]
        results, rows, *state, corner = _begin_subgraph(file, shapes)
        x = rows.op("SLICE", corner, _integers(batch, rows.shape[1]), shape=(batch, rows.shape[1]))
        state = step(kind, [functools.partial(_layer, matrix) for matrix in matrices], x, state)
        carried = results.op("DYNAMIC_UPDATE_SLICE", state[0], corner), rows, *state, corner + _integers(stride, 0)
        file.graph.outputs, file.graph = [value.index for value in carried], main
    size = _Value(file, file.new_constant("", _integers(*shapes[0])))
    zeros = size.op("FILL", np.array(0, np.float32), shape=shapes[0])
    inputs = [zeros.index, *given, file.new_constant("", _integers(start, 0))]
    outputs = [call.outputs[0], file.new_tensor("", shapes[1]), *call.outputs[1:], file.new_tensor("", [2], "int32")]
    return file.new_op("WHILE", inputs, outputs, written[key])


def _begin_subgraph(file: TfliteFile, shapes: list[list[int]]) -> list[_Value]:
    """Add a subgraph, have ``file`` be at it, and return its inputs."""
    file.graph = schema.SubGraphT(tensors=[], operators=[])
    file.model.subgraphs.append(file.graph)
    file.graph.inputs = [*(file.new_tensor("", shape) for shape in shapes), file.new_tensor("", [2], "int32")]
    return [_Value(file, index) for index in file.graph.inputs]
