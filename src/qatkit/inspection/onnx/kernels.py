"""Asking ONNX Runtime which kernel runs each layer.

Its optimizer replaces nodes, and builds the new names from the old. So it is given a copy in which each layer's node,
weight and results carry a marker, and the markers are looked for in the graph that comes out.
"""

import contextlib
import io
import re
import secrets
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from onnx import ModelProto, NodeProto

from qatkit.deploy.runtimes.ort import optimized_graph
from qatkit.inspection.dtypes import is_integer, type_name
from qatkit.inspection.layers import Kernel
from qatkit.inspection.onnx import loading
from qatkit.inspection.onnx.graph import OnnxGraph, all_graphs, attribute, operand
from qatkit.inspection.onnx.layers import WeightedNode
from qatkit.inspection.onnx.operators import OPERATORS, TAKING_CODES, Positions
from qatkit.inspection.onnx.weights import TO_STORAGE
from qatkit.support import files

_INT8_ACCURACY = 4  # MatMulNBits' accuracy_level at which it rounds its input and multiplies integers.
_BY_NODE, _BY_WEIGHT, _BY_RESULT = 8, 2, 1  # How much a marker tells. Weights and results can be shared.
_TAG = secrets.token_hex(3)
_MARKER = re.compile(rf"~{_TAG}:(\d+):(\d+)~")


def assign(
    model: ModelProto, graph: OnnxGraph, layers: list[WeightedNode], path: Path
) -> tuple[Counter[str], str | None]:
    """Give the layers their kernels on this CPU. Return the integer ones without weights, and the runtime's error."""
    with files.writing(f"a copy of {path} into {tempfile.gettempdir()} (TMPDIR)"), files.scratch() as folder:
        copy = Path(folder) / "model.onnx"
        try:
            _write(_marked(model, graph, layers), path.parent, copy)
            with contextlib.redirect_stdout(io.StringIO()):  # It prints some of its failures.
                optimized = OnnxGraph(optimized_graph(copy, copy.parent), copy.parent)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Its errors have no common base.
            files.require_room(copy.parent)
            return Counter(), _gist(_MARKER.sub("", str(error)).replace(str(copy), path.name)) or type(error).__name__
    _match(optimized, layers)
    for layer in layers:
        if layer.kernel is None and layer.node.output[0] in graph.constants:
            on_codes = layer.quantized and layer.weight.dequantize is None and is_integer(layer.weight.type)
            layer.kernel = Kernel("Constant", on_codes)
    ops = (node.op_type for node in optimized.nodes if not _with_weights(optimized, node))
    return Counter(op for op in ops if op.startswith((*TAKING_CODES, "MatMulInteger"))), None


def _markers_in(names: list[str]) -> set[tuple[int, int]]:
    """Return each marker's layer and worth."""
    return {(int(layer), int(worth)) for name in names for layer, worth in _MARKER.findall(name)}


def _marked(original: ModelProto, graph: OnnxGraph, layers: list[WeightedNode]) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(original)
    nodes = {tuple(node.output): node for inner in all_graphs(model.graph) for node in inner.node}
    suffixes: dict[str, str] = defaultdict(str)
    for index, layer in enumerate(layers):
        nodes[tuple(layer.node.output)].name += f"~{_TAG}:{index}:{_BY_NODE}~"
        for name in layer.lineage:
            suffixes[name] += f"~{_TAG}:{index}:{_BY_WEIGHT}~"
        result = layer.node.output[0]
        for name in filter(None, (result, *(reader.output[0] for _, reader in graph.followers(result, 4)))):
            suffixes[name] += f"~{_TAG}:{index}:{_BY_RESULT}~"
    names = {name: name + suffix for name, suffix in suffixes.items()}
    for inner in all_graphs(model.graph):
        loading.rename(inner, names)
    return model


def _write(model: ModelProto, source: Path, copy: Path) -> None:
    """Save the model with copies of its external data: ONNX Runtime follows no link out of a model's folder."""
    names = {location: f"weights{index}" for index, location in enumerate(loading.external_files(model))}
    for location, name in names.items():
        shutil.copyfile(source / location, copy.with_name(name))
    for tensor in loading.external_tensors(model):
        for entry in tensor.external_data:
            entry.value = names[entry.value] if entry.key == "location" else entry.value
    copy.write_bytes(model.SerializeToString())


def _gist(message: str) -> str:
    """Drop the status code, and the C++ file and signature, from one of ONNX Runtime's messages."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", message.strip())
    message = re.sub(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)? ", "", message)
    return " ".join(message.split())[:400]


def _with_weights(graph: OnnxGraph, node: NodeProto) -> list[Positions]:
    return [where for where in OPERATORS.get(node.op_type, ()) if operand(node, where.weight) in graph.constants]


def _match(graph: OnnxGraph, layers: list[WeightedNode]) -> None:
    """Give each layer the kernel with most of its markers, and one that no other layer has if there is a choice."""
    claims = []
    for position, node in enumerate(graph.nodes):
        for where in _with_weights(graph, node):
            weight = operand(node, where.weight)
            found = {marker for marker in _markers_in(graph.lineage(weight, TO_STORAGE)) if marker[1] == _BY_WEIGHT}
            scores: Counter[int] = Counter()
            for index, worth in found | _markers_in([node.name, *node.output]):
                scores[index] += worth
            kernel = Kernel(node.op_type, _is_integer(graph, node, weight, where.weight_grid is not None))
            alike = (index for index in scores if layers[index].positions.family == where.family)
            claims += [(-scores[index], index, (position, where.weight), kernel) for index in alike]
    taken = set()
    for may_share in (False, True):
        for score, index, place, kernel in sorted(claims):
            if layers[index].kernel is None and (place not in taken or (may_share and -score >= _BY_WEIGHT)):
                layers[index].kernel = kernel
                taken.add(place)


def _is_integer(graph: OnnxGraph, node: NodeProto, weight: str, takes_codes: bool) -> bool:
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level") == _INT8_ACCURACY)
    if node.op_type != "Gather":
        return takes_codes and node.op_type != "MatMulBnb4"
    table = graph.stored.get(graph.lineage(weight)[-1])
    return table is not None and is_integer(type_name(table.data_type))
