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
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto, NodeProto, helper

from qatkit.deploy.onnx.runtimes import optimized_graph
from qatkit.inspection import loading
from qatkit.inspection.formats import is_integer, type_name
from qatkit.inspection.graph import Graph, all_graphs, attribute, operand
from qatkit.inspection.layers import WeightedNode
from qatkit.inspection.operators import OPERATORS
from qatkit.inspection.weights import TO_STORAGE

_INT8_ACCURACY = 4  # MatMulNBits' accuracy_level at which it rounds its input and multiplies integers.
_BY_NODE, _BY_WEIGHT, _BY_RESULT = 8, 2, 1  # How much a marker tells. Weights and results can be shared.


@dataclass(frozen=True, kw_only=True)
class Kernel:
    op: str
    integer: bool


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """A kernel for each layer, None where it is unknown, and the integer kernels of the ops without weights."""

    of_layers: list[Kernel | None]
    others: dict[str, int] = field(default_factory=dict)
    error: str | None = None


class _Markers:
    def __init__(self) -> None:
        self.tag = f"~{secrets.token_hex(3)}:"
        self.pattern = re.compile(rf"{self.tag}(\d+)~")
        self.meanings: list[tuple[int, int]] = []

    def new(self, layer: int, worth: int) -> str:
        self.meanings.append((layer, worth))
        return f"{self.tag}{len(self.meanings) - 1}~"

    def read(self, names: list[str]) -> set[tuple[int, int]]:
        return {self.meanings[int(number)] for name in names for number in self.pattern.findall(name)}


def find(model: ModelProto, graph: Graph, layers: list[WeightedNode], path: Path) -> Kernels:
    """Return what ONNX Runtime runs on this CPU."""
    markers = _Markers()
    with tempfile.TemporaryDirectory(prefix="qatkit-inspect-") as folder:
        copy = Path(folder) / "model.onnx"
        try:
            _write(_marked(model, graph, layers, markers), path.parent, copy)
            with contextlib.redirect_stdout(io.StringIO()):  # It prints some of its failures.
                optimized = Graph(optimized_graph(copy, copy.parent), copy.parent)
        except Exception as error:  # Its errors have no common base.
            text = markers.pattern.sub("", str(error)).replace(str(copy), path.name)
            return Kernels(of_layers=[None] * len(layers), error=_gist(text) or type(error).__name__)
    kernels = _match(optimized, layers, markers)
    for index, layer in enumerate(layers):
        if kernels[index] is None and layer.node.output[0] in graph.constants:
            on_codes = layer.quantized and layer.dequantize is None and is_integer(layer.weight.type)
            kernels[index] = Kernel(op="Constant", integer=on_codes)
    ops = (node.op_type for node in optimized.nodes if not _has_weight(optimized, node))
    others = Counter(op for op in ops if op.startswith(("QLinear", "QGemm", "MatMulInteger")))
    return Kernels(of_layers=kernels, others=dict(others.most_common()))


def _marked(original: ModelProto, graph: Graph, layers: list[WeightedNode], markers: _Markers) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(original)
    nodes = {tuple(node.output): node for inner in all_graphs(model.graph) for node in inner.node}
    suffixes: dict[str, str] = defaultdict(str)
    for index, layer in enumerate(layers):
        nodes[tuple(layer.node.output)].name += markers.new(index, _BY_NODE)
        for name in layer.lineage:
            suffixes[name] += markers.new(index, _BY_WEIGHT)
        result = layer.node.output[0]
        for name in filter(None, (result, *(reader.output[0] for _, reader in graph.followers(result, 4)))):
            suffixes[name] += markers.new(index, _BY_RESULT)
    names = {name: name + suffix for name, suffix in suffixes.items()}
    for inner in all_graphs(model.graph):
        loading.rename(inner, names)
    return model


def _write(model: ModelProto, source: Path, copy: Path) -> None:
    """Save the model with copies of its external data: ONNX Runtime follows no link out of a model's folder."""
    files = {location: f"weights{index}" for index, location in enumerate(loading.external_files(model))}
    for location, name in files.items():
        shutil.copyfile(source / location, copy.with_name(name))
    for tensor in loading.external_tensors(model):
        for entry in tensor.external_data:
            entry.value = files[entry.value] if entry.key == "location" else entry.value
    copy.write_bytes(model.SerializeToString())


def _gist(message: str) -> str:
    """Drop the status code, and the C++ file and signature, from one of ONNX Runtime's messages."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", message.strip())
    message = re.sub(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)? ", "", message)
    return " ".join(message.split())[:400]


def _has_weight(graph: Graph, node: NodeProto) -> bool:
    return any(operand(node, operands.weight) in graph.constants for operands in OPERATORS.get(node.op_type, ()))


def _match(graph: Graph, layers: list[WeightedNode], markers: _Markers) -> list[Kernel | None]:
    """Give each layer the kernel with most of its markers, and one that no other layer has if there is a choice."""
    claims = []
    for position, node in enumerate(graph.nodes):
        for operands in OPERATORS.get(node.op_type, ()):
            if (weight := operand(node, operands.weight)) not in graph.constants:
                continue
            found = {marker for marker in markers.read(graph.lineage(weight, TO_STORAGE)) if marker[1] == _BY_WEIGHT}
            scores: Counter[int] = Counter()
            for layer, worth in found | markers.read([node.name, *node.output]):
                scores[layer] += worth
            kernel = Kernel(op=node.op_type, integer=_is_integer(graph, node, weight, operands.weight_grid is not None))
            claims += [
                (-score, layer, (position, operands.weight), kernel)
                for layer, score in scores.items()
                if layers[layer].operands.family == operands.family
            ]
    kernels: list[Kernel | None] = [None] * len(layers)
    taken = set()
    for may_share in (False, True):
        for score, layer, place, kernel in sorted(claims, key=lambda claim: claim[:3]):
            if kernels[layer] is None and (place not in taken or (may_share and -score >= _BY_WEIGHT)):
                kernels[layer] = kernel
                taken.add(place)
    return kernels


def _is_integer(graph: Graph, node: NodeProto, weight: str, takes_codes: bool) -> bool:
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level") == _INT8_ACCURACY)
    if node.op_type != "Gather":
        return takes_codes and node.op_type != "MatMulBnb4"
    table = graph.stored.get(graph.lineage(weight)[-1])
    return table is not None and is_integer(type_name(helper.tensor_dtype_to_np_dtype(table.data_type)))
