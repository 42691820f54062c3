"""Giving a converted file what the converter can't write: tables, layers with a scale per token, and 4-bit weights.

Importing this needs litert-torch, whose converter it teaches the stand-ins of ``builder.py``.
"""

from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from litert_converter.mlir import ir
from litert_converter.mlir.dialects import stablehlo
from litert_torch.backend import lowerings

from qatkit.deploy.runtimes.tflite_file import TfliteFile
from qatkit.deploy.writers.litert.builder import StandIn
from qatkit.deploy.writers.litert.widening import on_grid
from qatkit.deploy.writers.program.coded import fits_nibbles
from qatkit.formats.tensor import QuantizedTensor

_PREFIX = b"qatkit."
# The versions of the ops that take a scale per channel. A runtime that is too old then says so.
_FULLY_CONNECTED_VERSION, _LOOKUP_VERSION = 12, 4

_TAKE_NIBBLES = {
    "CONV_2D": ("int8", "int16"),
    "DEPTHWISE_CONV_2D": ("int8",),
    "FULLY_CONNECTED": ("int8", "int16"),
}
"""By op, the types of input under which it takes 4-bit weights."""
_TAKE_NIBBLES_IN_MICRO = {"CONV_2D": ("int8",), "DEPTHWISE_CONV_2D": ("int8",)}


@lowerings.lower(torch.ops.qatkit.stand_in)
def _custom_call(context: Any, x: Any, index: int, shape: list[int]) -> Any:
    return stablehlo.custom_call([ir.RankedTensorType.get(shape, ir.F32Type.get())], [x], f"{_PREFIX.decode()}{index}")


def replace_stand_ins(file: TfliteFile, stand_ins: list[StandIn], is_micro: bool) -> None:
    filler = _Filler(file, stand_ins, is_micro)
    file.graph.operators = [new for op in file.graph.operators for new in filler.ops_for(op)]


class _Filler:
    """Replaces the stand-ins. ``stored`` has the tensor of each weight, so that a table and its head share one."""

    def __init__(self, file: TfliteFile, stand_ins: list[StandIn], is_micro: bool) -> None:
        self.file, self.stand_ins, self.is_micro = file, stand_ins, is_micro
        self.stored: list[tuple[QuantizedTensor, int]] = []

    def ops_for(self, op: Any) -> list[Any]:
        name = getattr(op.builtinOptions2, "callTargetName", b"")
        if not name.startswith(_PREFIX):
            return [op]
        file, (kind, weight, values) = self.file, self.stand_ins[int(name.removeprefix(_PREFIX))]
        floats: Any = None if values is None else values.detach().numpy()
        if weight is None:
            file.store(op.outputs[0], floats)
            return []
        if kind == "lookup":
            return self.lookup(weight, *op.inputs, *op.outputs)
        bias = -1 if floats is None else file.new_constant(f"{weight.name}.bias", floats)
        inputs = [*op.inputs, self.weight(weight), bias]
        options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=True)
        return [file.new_op("FULLY_CONNECTED", inputs, op.outputs, options, _FULLY_CONNECTED_VERSION)]

    def lookup(self, table: QuantizedTensor, ids: int, result: int) -> list[Any]:
        """TFLite Micro would give all rows the first one's scale, so there the scales are a table of their own."""
        file, shape = self.file, self.file.graph.tensors[result].shape
        if not self.is_micro or table.groups.axis is None:
            return [file.new_op("EMBEDDING_LOOKUP", [ids, self.weight(table)], [result], version=_LOOKUP_VERSION)]
        codes = file.new_constant(table.name, table.codes.numpy(), on_grid(1))
        scales = file.new_constant(f"{table.name}.scales", table.scale.unsqueeze(1).numpy())
        factors = [file.new_tensor(f"codes{result}", shape), file.new_tensor(f"scales{result}", (shape[0], 1))]
        return [
            file.new_op("EMBEDDING_LOOKUP", [ids, codes], factors[:1], version=_LOOKUP_VERSION),
            file.new_op("EMBEDDING_LOOKUP", [ids, scales], factors[1:]),
            file.new_op("MUL", factors, [result], schema.MulOptionsT()),
        ]

    def weight(self, weight: QuantizedTensor) -> int:
        for other, index in self.stored:
            if other.name == weight.name and other.codes.equal(weight.codes) and other.scale.equal(weight.scale):
                return index
        if (block := weight.groups.block) is None:
            quantization = on_grid(weight.scale.numpy())
        else:
            scales = self.file.new_constant(f"{weight.name}.scales", weight.scale.half().numpy())
            quantization = schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(scales, -1, block),
            )
        self.stored.append((weight, index := self.file.new_tensor(weight.name, quantization=quantization)))
        self.file.store(index, weight.codes.numpy(), "int4" if fits_nibbles(weight) and not self.is_micro else None)
        return index


def pack_weights(file: TfliteFile, is_micro: bool) -> None:
    """Store in 4 bits the converter's weights whose codes fit, if every op that reads them takes that."""
    takers = _TAKE_NIBBLES_IN_MICRO if is_micro else _TAKE_NIBBLES
    readers = [(index, op) for op in file.graph.operators for index in op.inputs[1:2] if index >= 0]
    refused = {index for index, op in readers if file.type(op.inputs[0]) not in takers.get(file.name(op), ())}
    for index in {index for index, _ in readers} - refused:
        codes = file.values(index)
        if codes is not None and codes.dtype == np.int8 and -8 <= codes.min() <= codes.max() < 8:
            file.store(index, codes, "int4")
