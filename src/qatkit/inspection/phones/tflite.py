"""Reading a ``.tflite`` file. Importing this needs ai-edge-litert."""

import re
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qatkit.deploy.runtimes.tflite_file import TfliteFile
from qatkit.inspection.phones.graph import VIEW, Method, Op, Value

# Their work is that of the ops in their subgraphs.
_CALLS = ("WHILE", "IF", "CALL_ONCE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")


def read(content: bytes) -> tuple[str, list[Method]]:
    """Return the file's producer and its subgraphs."""
    packed = schema.Model.GetRootAs(content)
    for buffer in map(packed.Buffers, range(packed.BuffersLength())):
        if buffer.Offset() + buffer.Size() > len(content):  # Large models keep their weights after the flatbuffer.
            raise ValueError("its weights end early")
    file = TfliteFile(content)
    graphs = [_values(file, graph) for graph in file.model.subgraphs]
    methods = [
        Method(
            _text(graph.name) or f"subgraph {index}",
            [_op(file, op, values, graphs) for op in graph.operators],
            {},
            {},
            [value for value in values if value.constant],
        )
        for index, (graph, values) in enumerate(zip(file.model.subgraphs, graphs, strict=True))
    ]
    for signature in file.model.signatureDefs or ():
        method, values = methods[signature.subgraphIndex], graphs[signature.subgraphIndex]
        method.name, graph = _text(signature.signatureKey), file.model.subgraphs[signature.subgraphIndex]
        method.inputs = _by_place(signature.inputs, graph.inputs, values)
        method.outputs = _by_place(signature.outputs, graph.outputs, values)
    if not methods[0].outputs:
        first = file.model.subgraphs[0]
        methods[0].inputs, methods[0].outputs = (
            {_text(first.tensors[index].name) or f"tensor {index}": graphs[0][index] for index in indices or ()}
            for indices in (first.inputs, first.outputs)
        )
    return _text(file.model.description).rstrip("."), methods


def _by_place(entries: Any, order: Any, values: list[Value]) -> dict[str, Value]:
    """A signature sorts its tensors by name, but an app that knows no names goes by the subgraph's order."""
    places = {index: place for place, index in enumerate(order or ())}
    ordered = sorted(entries or (), key=lambda entry: places.get(entry.tensorIndex, len(places)))
    return {_text(entry.name): values[entry.tensorIndex] for entry in ordered}


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _values(file: TfliteFile, graph: Any) -> list[Value]:
    file.graph, values = graph, []
    for index, tensor in enumerate(graph.tensors or ()):
        data = file.model.buffers[tensor.buffer].data
        value = Value(_short(_text(tensor.name)), file.type(index), tensor.shape or [])
        if data is not None and len(data):
            value.data, value.encoding = np.frombuffer(data, np.uint8), "sparse" if tensor.sparsity else "plain"
        value.constant = value.data is not None or bool(tensor.externalBuffer)
        if tensor.shapeSignature and not value.constant:
            value.shape = [None if length < 0 else length for length in tensor.shapeSignature]
        values.append(value)
    for value, tensor in zip(values, graph.tensors or (), strict=True):
        grid = tensor.quantization
        if grid is None or value.is_float:
            continue
        if hasattr(grid.details, "scales"):  # These are tensors of their own.
            value.scale, value.blocks = values[grid.details.scales], True
            value.zero = values[grid.details.zeroPoints] if grid.details.zeroPoints > 0 else None
        elif grid.scale is not None and len(grid.scale):
            value.scale = Value.of(grid.scale)
            value.zero = None if grid.zeroPoint is None else Value.of(grid.zeroPoint)
    return values


def _short(name: str) -> str:
    """Converters join the places of all the ops that they fused. Keep the innermost, without Python's packages."""
    if ";" not in name:
        return name
    place = max(name.split(";"), key=lambda place: place.count("/"))
    return re.sub(r"(?<![\w.])(\w+\.)+(?=_?[A-Z])", "", place) if "/" in place else ""


def _op(file: TfliteFile, op: Any, values: list[Value], graphs: list[list[Value]]) -> Op:
    name = file.name(op) or "an op of a later LiteRT"
    inputs = [values[index] if index >= 0 else None for index in op.inputs or ()]
    outputs = [values[index] for index in op.outputs or () if index >= 0]
    if name == "CUSTOM":
        size = 0 if op.customOptions is None else len(op.customOptions)
        size += sum(value.size for value in inputs if value and value.constant)
        return Op(_text(file.model.operatorCodes[op.opcodeIndex].customCode), inputs, outputs, "custom", size)
    if name in ("WHILE", "STABLEHLO_COMPOSITE"):  # These may hand a weight to their subgraph.
        loops = name == "WHILE"
        index = op.builtinOptions.bodySubgraphIndex if loops else op.builtinOptions2.decompositionSubgraphIndex
        body = file.model.subgraphs[index]
        for place, (given, inner) in enumerate(zip(inputs, body.inputs, strict=True)):
            if not loops or body.outputs[place] == inner:
                Op(VIEW, [given], [graphs[index][inner]])
    return Op(name, inputs, outputs, None if name in _CALLS else "builtin")
