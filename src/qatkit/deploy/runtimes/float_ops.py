"""Finding the ops that a runtime computes in float between two of its integer kernels."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple


class RuntimeNode(NamedTuple):
    """A node of a runtime's own graph.

    Attributes:
        role: an ``"integer"`` kernel with weights; arithmetic in ``"float"``; reading a ``"shape"``; or ``"other"``.
    """

    op: str
    role: Literal["integer", "float", "shape", "other"]
    inputs: Sequence[str]
    outputs: Sequence[str]


def between_integers(nodes: Sequence[RuntimeNode]) -> dict[str, int]:
    """Count them by op. The nodes are in an order in which they can run."""
    after: set[str] = set()
    before: set[str] = set()
    for node in nodes:
        if node.role == "integer" or (node.role != "shape" and after.intersection(node.inputs)):
            after.update(node.outputs)
    for node in reversed(nodes):
        if node.role == "integer" or (node.role != "shape" and before.intersection(node.outputs)):
            before.update(node.inputs)
    between = after & before
    return dict(Counter(node.op for node in nodes if node.role == "float" and between.intersection(node.outputs)))
