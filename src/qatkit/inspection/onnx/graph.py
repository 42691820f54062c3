"""Looking up the nodes and constants of a graph and of its subgraphs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

# Ops that pass on the numbers of their first input, or some of them.
_REARRANGING = {
    "Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand",
}  # fmt: skip
_NEVER_CONSTANT = ("If", "Loop", "Scan", "Random", "Bernoulli", "Multinomial")
_FIRST_WITH_ALL_QDQ = 21  # The reference evaluator lacks the older versions of Q and DQ, which this one includes.


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for entry in node.attribute:
        yield from [entry.g] if entry.HasField("g") else entry.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def operand(node: NodeProto, index: int | None) -> str:
    """Return the name of an input, or "" if the node has none there."""
    return node.input[index] if index is not None and index < len(node.input) else ""


def with_grid(node: NodeProto, codes: str = "") -> tuple[str, str, str]:
    """Return an input, by default the first, with the scale and the zero point that follow it."""
    at = list(node.input).index(codes) if codes else 0
    return operand(node, at), operand(node, at + 1), operand(node, at + 2)


def only_moves_values(node: NodeProto) -> bool:
    return node.op_type in _REARRANGING or (node.op_type == "Sum" and len(node.input) == 1)


class OnnxGraph:
    """One index over a graph and its subgraphs, whose values must have distinct names.

    External data is read from ``folder`` when asked for and not kept, so that it need not fit in memory.
    """

    def __init__(self, proto: GraphProto, folder: Path, opset: int = _FIRST_WITH_ALL_QDQ) -> None:
        self.folder, self.opset = folder, opset
        self.nodes: list[NodeProto] = []
        self.stored: dict[str, TensorProto] = {}
        self.types: dict[str, int] = {}
        self.producers: dict[str, NodeProto] = {}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self.constants: set[str] = set()
        self.inputs = {value.name for value in proto.input}
        self._add(proto)
        self._find_constants()

    def _add(self, graph: GraphProto) -> None:
        self.stored |= {tensor.name: tensor for tensor in graph.initializer}
        self.constants.update(tensor.name for tensor in graph.initializer)
        self.types |= {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        for node in graph.node:
            self.nodes.append(node)
            self.producers |= {name: node for name in node.output if name}
            for name in dict.fromkeys(node.input):
                self.consumers[name].append(node)
            if node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
                self.stored[node.output[0]] = tensor
            for inner in subgraphs(node):
                self._add(inner)

    def _find_constants(self) -> None:
        """Find the values that follow from constants alone. Some tools leave their nodes out of topological order."""
        pending = self.nodes[::-1]
        while pending:
            node = pending.pop()
            made = {name for name in node.output if name} - self.constants
            known = all(name in self.constants for name in node.input if name)
            if made and known and not node.op_type.startswith(_NEVER_CONSTANT):
                self.constants |= made
                pending += [reader for name in made for reader in self.consumers.get(name, ())]

    def made_by(self, name: str, *ops: str) -> NodeProto | None:
        node = self.producers.get(name)
        return node if node is not None and node.op_type in ops else None

    def lineage(self, name: str, also: Collection[str] = ()) -> list[str]:
        """Return ``name`` and the values that it comes from, back through rearranging ops and those in ``also``."""
        names = [name]
        while (node := self.producers.get(names[-1])) is not None and (only_moves_values(node) or node.op_type in also):
            sources = list(node.input[: 2 if node.op_type == "Mul" else 1])
            if not sources or (source := max(sources, key=self._size_of)) in names:
                break
            names.append(source)
        return names

    def _size_of(self, name: str) -> float:
        """Rank the operands of a product: the computed or larger one is the data, and the other is its factor."""
        return float(np.prod(self.stored[name].dims)) if name in self.stored else np.inf

    def followers(self, name: str, limit: int = 8) -> Iterator[tuple[str, NodeProto]]:
        """Yield each value after ``name`` with its reader, for as long as it has just one."""
        for _ in range(limit):
            readers = [node for node in self.consumers.get(name, ()) if node.op_type != "Shape"]
            if not readers or (len(readers) > 1 and any(node.op_type != QUANTIZE for node in readers)):
                return
            yield name, readers[0]
            name = readers[0].output[0]

    def readers(self, name: str) -> Iterator[tuple[str, NodeProto]]:
        """Yield the ops that compute with ``name``, each with the rearranged form in which it gets it."""
        names = [name]
        for value in names:
            for node in self.consumers.get(value, ()):
                if not only_moves_values(node):
                    yield value, node
                elif value == node.input[0]:
                    names += [result for result in node.output if result not in names]

    def value(self, name: str, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray | None:
        """Compute a constant, with ``given`` in place of some values. None if it is not one, or is beyond ONNX."""
        if given and name in given:
            return given[name]
        if name in self.stored:
            return self._read(self.stored[name])
        if name not in self.constants or name not in self.producers:
            return None
        node = NodeProto()
        node.CopyFrom(self.producers[name])
        feeds = {source: self.value(source, given) for source in node.input if source}
        if any(feed is None for feed in feeds.values()):
            return None
        node.domain = ""  # ONNX Runtime's own Q and DQ mean the same as the standard ones.
        opset = max(self.opset, _FIRST_WITH_ALL_QDQ) if node.op_type in (QUANTIZE, DEQUANTIZE) else self.opset
        inputs, outputs = ([helper.make_empty_tensor_value_info(n) for n in names] for names in (feeds, [name]))
        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets={"": opset})
                results: Any = evaluator.run(None, feeds)
        except Exception:  # It has no error type of its own.
            return None
        return np.asarray(results[0])

    def _read(self, tensor: TensorProto) -> np.ndarray:
        if tensor.data_location == TensorProto.EXTERNAL:
            # Not onnx's reader, which refuses the symbolic links that model hubs' caches are made of.
            where = {entry.key: entry.value for entry in tensor.external_data}
            with (self.folder / where["location"]).open("rb") as file:
                file.seek(int(where.get("offset", 0)))
                data = file.read(int(where.get("length", -1)))
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)
