"""What all passes share."""

from typing import Any

from qatkit.passes.graph import Graph
from qatkit.recording.dataflow import Node
from qatkit.support.checks import as_tuple
from qatkit.support.errors import QuantizationError

SKIP = ("skip_quant",)


class Pass:
    """Edits a graph in place. Arguments are checked when the pass is made, and the graph before it is changed."""

    def apply(self, graph: Graph) -> Graph:
        """Run the pass, and return the graph."""
        if not isinstance(graph, Graph):
            raise QuantizationError(
                f"{self._name}: apply takes the result of qatkit.capture, not {type(graph).__name__}"
            )
        self._run(graph)
        return graph.settle()

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _run(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._visit(graph, node)

    def _visit(self, graph: Graph, node: Node) -> None:
        raise NotImplementedError


def as_strings(owner: str, name: str, value: Any) -> tuple[str, ...]:
    found = as_tuple(value)
    if not all(isinstance(item, str) for item in found):
        raise QuantizationError(f"{owner}: {name} must be a string or a list of strings, not {value!r}")
    return found


def is_skipped(node: Node, patterns: tuple[str, ...]) -> bool:
    return any(pattern in node.module for pattern in patterns)
