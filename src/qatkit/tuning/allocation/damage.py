"""Estimating from the Hessian what quantizing each layer of a language model costs, with no run for each layer.

Each number is the rise in KL divergence that is left after tuning, up to one common factor.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qatkit.formats.format import Format, resolve, searched_type
from qatkit.models.weights import ModelWeights
from qatkit.quantizers.gptq import Cholesky
from qatkit.recording.inputs import Inputs
from qatkit.snapshots import evaluating
from qatkit.support.collectives import from_all_ranks
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.draws import draw
from qatkit.tuning.hessian import SIDE, Hessian
from qatkit.tuning.hessian.language import BlockHessians, LanguageHessians
from qatkit.tuning.rounding.judge import RowErrors, row_errors
from qatkit.tuning.rounding.language import output_factors
from qatkit.tuning.walker import Walker, token_ids

_SAMPLED_ROWS = 32
_HELD_EVERY = 3
_TINY = 1e-9


def drawn_rows(weights: ModelWeights, name: str, shares: Tensor | None) -> Tensor:
    """Draw some rows of a weight, each as often as its share of the cost. Their mean cost stands for the whole."""
    weight = weights.quantizers[name].as_rows(weights.original(name))
    shares = torch.ones(len(weight), device="cpu") if shares is None else shares.cpu()
    shares = shares.repeat(len(weight) // len(shares))  # The experts of a stack share their output factor.
    return weight[draw(shares.expand(_SAMPLED_ROWS, -1), torch.Generator().manual_seed(0)).to(weight.device)].float()


class TunedDamage:
    """Rounds a few rows of each weight with GPTQ, to each of its formats, and measures their error on other batches.

    Layers differ widely in how much of plain rounding's error GPTQ takes away. Experts count as plainly rounded.
    """

    def __init__(self, walker: Walker, formats: Mapping[str, list[Format]]) -> None:
        self.walker, self.weights, self.formats = walker, walker.weights, formats

    def measure(self, batches: list[Inputs], side: int = SIDE) -> dict[str, list[float]]:
        """Return the cost of each weight in each format. The model must hold its float weights."""
        batches, walker = batches if len(batches) > 1 else batches * 2, self.walker
        held, sizes = max(1, len(batches) // _HELD_EVERY), [float(walker.real_tokens(each).sum()) for each in batches]
        share, costs = sum(sizes[-held:]) / sum(sizes), dict[str, list[float]]()
        with evaluating(walker.model), full_precision():
            estimate = LanguageHessians(walker, batches, self.weights.original, Store(), side, held)
            for found in estimate.by_block(self.formats, "Measuring layers"):
                costs |= {name: [cost / share for cost in row] for name, row in self._of_block(found)}
            ids = torch.cat([token_ids(inputs).flatten().cpu() for inputs in batches])
            for name, hessian in estimate.of_ends(self.formats).items():
                costs[name] = self._of_table(name, hessian, ids)
        by_rank = from_all_ranks({name: costs.get(name) or self._unmeasured(name) for name in self.formats})
        return {name: [*map(sum, zip(*(own[name] for own in by_rank), strict=True))] for name in self.formats}

    def _of_block(self, found: BlockHessians) -> Iterator[tuple[str, list[float]]]:
        for names in found.by_input():
            errors_of = row_errors(found.hessians[names[0]])
            for name, (x, gradients) in found.held_rows(names).items():
                squares = gradients.square()
                x = x * squares.sum(1, keepdim=True).sqrt()
                left = _left_by_feedback(output_factors(found.hessians[name]))
                errors = self._errors(name, squares.sum(0), errors_of)
                yield name, [left * _mean_sum((error @ x.T).square()) for error in errors]

    def _of_table(self, name: str, hessian: Hessian, ids: Tensor) -> list[float]:
        """A row matters as often as its token comes. GPTQ has seen this text, and so looks better than it is."""
        assert hessian.inputs is not None
        counts = ids.bincount(minlength=len(self.weights.parameters[name])).float()
        is_by_token = self.weights.matrix_shape(name)[0] == len(counts)
        errors = self._errors(name, counts if is_by_token else None, row_errors(hessian))
        optimism = (1 + min(len(hessian.inputs) / hessian.rows, 1)) ** 2
        return [optimism * _mean_sum(error @ hessian.inputs * error) for error in errors]

    def _unmeasured(self, name: str) -> list[float]:
        """A weight that no token reached, such as a rare expert, gets what bytes the others leave."""
        return [_TINY * 4.0 ** -resolve(format, "weight").bits for format in self.formats[name]]

    def _errors(self, name: str, shares: Tensor | None, errors_of: RowErrors) -> Iterator[Tensor]:
        """Yield the errors of the same few rows in each of the weight's formats."""
        rows = drawn_rows(self.weights, name, shares).to(self.walker.device)
        for format in self.formats[name]:
            yield errors_of(rows, searched_type(resolve(format, "weight"), rows.shape[1]))


def _left_by_feedback(outputs: Cholesky | None) -> float:
    """Return the share of an error's cost that the later rows can't make up for."""
    if outputs is None:
        return 1
    diagonal = (outputs.spread.square() @ outputs.costs.unsqueeze(2)) * outputs.unit
    return float((outputs.costs.unsqueeze(2) * outputs.unit).sum() / diagonal.sum())


def _mean_sum(values: Tensor) -> float:
    return float(values.sum(1).mean().nan_to_num())
