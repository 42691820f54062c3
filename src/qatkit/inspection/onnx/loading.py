"""Loading an untrusted ONNX file, with its local functions inlined and a distinct name for every value."""

from collections.abc import Iterator
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto, inliner

from qatkit.inspection.onnx.graph import all_graphs, subgraphs
from qatkit.support.errors import QuantizationError

_LARGEST_MESSAGE = 2**31


def load_onnx(path: Path) -> ModelProto:
    """Return the model without its external data, which is checked to be there."""
    model = _parse(path)
    if model.functions:
        model = inliner.inline_local_functions(model)
    _check_external_data(model, path)
    _make_names_distinct(model.graph, {}, set())
    return model


def _parse(path: Path) -> ModelProto:
    try:
        model = onnx.load(path, "protobuf", False) if path.stat().st_size < _LARGEST_MESSAGE else ModelProto()
    except DecodeError:
        model = ModelProto()
    if not (model.ir_version and model.opset_import and model.graph.output):
        raise QuantizationError(
            f"{path} is not an ONNX model, nor a GGUF, LiteRT or ExecuTorch file, or is cut short; "
            "export or download it again"
        )
    return model


def external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        in_nodes = (tensor for node in graph.node for entry in node.attribute for tensor in (entry.t, *entry.tensors))
        yield from (t for t in (*graph.initializer, *in_nodes) if t.data_location == TensorProto.EXTERNAL)


def external_files(model: ModelProto) -> set[str]:
    return {entry.value for t in external_tensors(model) for entry in t.external_data if entry.key == "location"}


def _check_external_data(model: ModelProto, path: Path) -> None:
    for tensor in external_tensors(model):
        where = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePath(where.get("location", ""))
        if location.anchor or ".." in location.parts:
            raise QuantizationError(f"{path} keeps its weights in {location}, outside its folder, which ONNX forbids")
        data = path.parent / location
        if not data.is_file():
            raise QuantizationError(f"{path} keeps its weights in {data}, which is missing; copy it beside the model")
        if int(where.get("offset", 0)) + int(where.get("length", 0)) > data.stat().st_size:
            raise QuantizationError(f"{data}, which holds the weights of {path}, is cut short; copy it again")


def rename(graph: GraphProto, names: dict[str, str]) -> None:
    """Rename values in one graph, without its subgraphs."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def _make_names_distinct(graph: GraphProto, outer: dict[str, str], taken: set[str]) -> None:
    """The branches of an If may each have a value of the same name."""
    own = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    own += [name for node in graph.node for name in node.output if name]
    names = dict(outer)
    for name in dict.fromkeys(own):
        names[name] = name
        while names[name] in taken:
            names[name] += "'"
        taken.add(names[name])
    rename(graph, names)
    for node in graph.node:
        for inner in subgraphs(node):
            _make_names_distinct(inner, names, taken)
