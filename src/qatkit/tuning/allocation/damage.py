"""Estimating from the Hessian what quantizing each layer of a language model costs, with no run for each layer.

``choose_bits`` and ``report`` both read these numbers. Each is the rise in KL divergence, up to one common factor.
"""

import torch
from torch import Tensor

from qatkit.formats.format import Format, resolve, searched_type
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import evaluating
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.hessian import draw
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.walker import Walker

_SAMPLED_ROWS = 32


class DamageEstimate:
    """The diagonals of each quantized weight's Hessian, from one backward pass for each batch.

    Attributes:
        weights: the model's parameters and the quantizers of its weights, by name.
    """

    def __init__(self, engine: Engine) -> None:
        self.walker = Walker(engine)
        self.engine, self.weights = engine, self.walker.weights
        self._diagonals: dict[str, tuple[Tensor, Tensor | None]] = {}

    def measure(self, batches: list[Inputs]) -> None:
        """Run the Hessian pass. The model must hold its float weights."""
        with evaluating(self.engine.root), full_precision():
            estimate = LanguageHessians(self.walker, batches, self.weights.original, Store(), side=1)
            names = {self.weights.embedding, self.weights.head}.union(*self.walker.layers) - {""}
            blocks = estimate.by_block(names, "Estimating Hessians")
            hessians = {name: hessian for found in blocks for name, hessian in found.hessians.items()}
            hessians |= estimate.of_ends(names)
        self._diagonals = {name: hessian.diagonals() for name, hessian in hessians.items()}

    def of_weight(self, name: str, formats: list[Format]) -> list[float]:
        """Return the cost of rounding a weight to the nearest levels of each format."""
        rows = self._sampled_rows(name)
        types = (searched_type(resolve(format, "weight"), rows.shape[1]) for format in formats)
        return [self._cost(name, (round_blocks(rows, number).values() - rows).square()) for number in types]

    def of_input(self, name: str, noise: Tensor) -> float:
        """Return the cost of an input whose channels have these ratios of squared error to squared signal.

        A relative error in a channel of the input has the effect of the same error in the weights that read it.
        """
        rows = self._sampled_rows(name)
        return self._cost(name, rows.square() * noise.to(rows.device))

    def _sampled_rows(self, name: str) -> Tensor:
        """Draw some rows of the weight, each as often as its output matters. Their mean cost stands for the whole."""
        weight, outputs = self.weights.quantizers[name].as_rows(self.weights.original(name)), self._diagonals[name][1]
        shares = weight.new_ones(len(weight), dtype=torch.float32) if outputs is None else outputs
        shares = shares.repeat(len(weight) // len(shares))  # The experts of a stack share their output factor.
        return weight[draw(shares.expand(_SAMPLED_ROWS, -1), torch.Generator().manual_seed(0))].float()

    def _cost(self, name: str, squared_errors: Tensor) -> float:
        return float((squared_errors.mean(0) @ self._diagonals[name][0].to(squared_errors.device)).nan_to_num())
