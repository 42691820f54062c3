"""Finding the ops that a runtime computes in float between two of its integer kernels."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Step(NamedTuple):
    """A node of a runtime's own graph.

    Attributes:
        role: an ``"integer"`` kernel with weights; arithmetic in ``"float"``; reading a ``"shape"``; or ``"other"``.
    """

    op: str
    role: Literal["integer", "float", "shape", "other"]
    inputs: Sequence[str]
    outputs: Sequence[str]


def between_integers(steps: Sequence[Step]) -> dict[str, int]:
    """Count them by op. The steps are in an order in which they can run."""
    after: set[str] = set()
    before: set[str] = set()
    for step in steps:
        if step.role == "integer" or (step.role != "shape" and after.intersection(step.inputs)):
            after.update(step.outputs)
    for step in reversed(steps):
        if step.role == "integer" or (step.role != "shape" and before.intersection(step.outputs)):
            before.update(step.inputs)
    between = after & before
    return dict(Counter(step.op for step in steps if step.role == "float" and between.intersection(step.outputs)))
