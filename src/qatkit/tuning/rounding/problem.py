"""What a method that chooses how a layer's weights round is given."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_WIDEST, _SPAN, _INPUTS_PER_OUTPUT = 5120, 1024, 4


class Choice(NamedTuple):
    """What there is to choose when a layer's weights are rounded. All are ``[groups, outputs, inputs]``.

    Attributes:
        position: the weights, in steps from zero.
        lowest: the least code that each may get, with the zero point taken off.
    """

    position: Tensor
    step: Tensor
    lowest: Tensor
    highest: Tensor


class Rows(NamedTuple):
    """The same places of a layer's input, as ``[groups, n, inputs]``, with and without the errors before it."""

    quantized: Tensor
    exact: Tensor

    def errors(self, values: Tensor, weights: Tensor, some: Tensor | slice) -> Tensor:
        """Return how far ``some`` outputs are from the float model's, with ``values`` in place of its ``weights``."""
        return self.quantized[:, some] @ values.mT - self.exact[:, some] @ weights.mT


Rounding = Callable[[Choice], Tensor]
"""Returns the codes, for any chunk of a layer's outputs."""

Rounder = Callable[[Rows], Rounding]


def span_of(outputs: int, inputs: int) -> int:
    """Return how many inputs to weigh against each other: all, unless their square dwarfs the weight."""
    most = _INPUTS_PER_OUTPUT * outputs
    return inputs if inputs <= max(_WIDEST, most) else max(_SPAN, most)
