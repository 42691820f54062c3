"""Reading the graph that a ``.pte`` file hands to XNNPACK. Importing this needs ExecuTorch."""

import functools
import importlib.resources
import re
import runpy
from typing import Any

import numpy as np
from executorch.backends.xnnpack import serialization
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.exir._serialize._flatbuffer import _run_flatc

from qatkit.inspection.phones.graph import Op, Value
from qatkit.support import files
from qatkit.support.errors import explained

# By the end of XNNPACK's names, whose start tells the kind of scales.
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TYPES |= {name: name for name in ("uint8", "int8", "int4", "int32")}
_IS_EXTERNAL = 0b11  # The flags of an input and of an output.


class _Schema:
    """XNNPACK's schema as Python, which ExecuTorch does not ship. The JSON of flatc would round small scales to 0."""

    def __init__(self) -> None:
        source = importlib.resources.files(serialization) / "schema.fbs"
        with explained("could not compile XNNPACK's schema in the temporary folder"), files.scratch() as folder:
            _run_flatc(["--python", "--gen-onefile", "-o", str(folder), str(source)])
            self.classes = runpy.run_path(str(folder / "schema_generated.py"))
        self.aliases = dict(re.findall(r"(XNN\w+) *: *(_XNN\w+)", source.read_text(encoding="utf-8")))

    def name(self, enum: str, number: int) -> str:
        return {value: name for name, value in vars(self.classes[enum]).items()}[number]

    def member(self, union: str, number: int, table: Any) -> tuple[str, Any]:
        """Return the name of what a union holds, and its reader."""
        name = self.name(union, number)
        reader = self.classes[self.aliases.get(name, name)]()
        reader.Init(table.Bytes, table.Pos)
        return name, reader


_schema = functools.cache(_Schema)


def read(blob: np.ndarray, named: dict[str, np.ndarray], arguments: list[Value | None]) -> tuple[list[Op], list[Value]]:
    """Return the ops and the constants of a delegate that is called with these arguments."""
    schema, header = _schema(), XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH].tobytes())
    graph = schema.classes["XNNGraph"].GetRootAs(blob.data, header.flatbuffer_offset)

    def constant(index: int, type: str, shape: list[int | None]) -> Value:
        if index >= graph.ConstantDataLength():
            raise IndexError(f"XNNPACK's graph has no constant {index}")
        place = graph.ConstantData(index)
        if key := place.NamedKey():
            data = named.get(key.decode())
        else:
            data = blob[header.constant_data_offset + place.Offset() :][: place.Size()]
        return Value("", type, shape, True, data, "offset")

    values, constants = {}, []
    for entry in map(graph.Xvalues, range(graph.XvaluesLength())):
        kind, held = schema.member("XValueUnion", entry.XvalueUnionType(), entry.XvalueUnion())
        tensor = held if kind == "XNNTensorValue" else held.TensorValue()
        datatype = schema.name("XNNDatatype", tensor.Datatype())
        type = next((_TYPES[end] for end in _TYPES if datatype.endswith(end)), datatype)
        value = Value("", type, tensor.DimsAsNumpy().tolist() if tensor.DimsLength() else [])
        if tensor.ConstantBufferIdx():
            constants.append(value := constant(tensor.ConstantBufferIdx(), type, value.shape))
        elif tensor.Flags() & _IS_EXTERNAL and (outer := arguments[tensor.ExternalId()]) and outer.type == type:
            value = outer
        values[tensor.IdOut()] = value
        if tensor is held:
            continue
        kind, grid = schema.member("XNNQuantParams", held.QuantParamsType(), held.QuantParams())
        value.blocks = kind == "PerChannelGroupQuant"
        if kind == "PerTensorQuant":
            value.scale, value.zero = Value.of(grid.Scale()), Value.of(grid.ZeroPoint())
        elif kind == "PerTokenDynamicQuant":
            value.scale = Value("", "float32", [None])
        elif grid.ScaleLength():
            value.scale = Value.of(grid.ScaleAsNumpy())
        else:
            value.scale = constant(grid.ScaleBufferIdx(), "bfloat16" if value.blocks else "float32", [grid.NumScales()])
            constants.append(value.scale)
    return [_op(node, values) for node in map(graph.Xnodes, range(graph.XnodesLength()))], constants


def _op(node: Any, values: dict[int, Value]) -> Op:
    name, call = _schema().member("XNodeUnion", node.XnodeUnionType(), node.XnodeUnion())
    ids = {field: getattr(call, field)() for field in vars(type(call)) if field.endswith("Id")}
    inputs = [values.get(id) for field, id in ids.items() if not field.startswith("Output")]
    outputs = [values[id] for field, id in ids.items() if field.startswith("Output")]
    return Op(name.removeprefix("XNN"), inputs, outputs, "XNNPACK")
