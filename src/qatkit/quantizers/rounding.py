"""What a method that chooses how a layer's weights round is given."""

from typing import NamedTuple

from torch import Tensor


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
