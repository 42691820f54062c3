"""Estimating from the Hessian what quantizing each layer of a language model costs, with no run for each layer.

``report`` reads what plain rounding costs, and ``choose_bits`` what is left after tuning. Each number is the rise in KL
divergence, up to one common factor.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qatkit.formats.format import Format, resolve, searched_type
from qatkit.models.weights import ModelWeights
from qatkit.quantizers.gptq import Cholesky
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import evaluating
from qatkit.support.collectives import from_all_ranks
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.hessian import SIDE, Hessian, draw
from qatkit.tuning.hessian.language import BlockHessians, LanguageHessians
from qatkit.tuning.rounding.language import block_of, input_factors, output_factors
from qatkit.tuning.walker import Walker, token_ids

_SAMPLED_ROWS = 32
_HELD_EVERY = 3
_TINY = 1e-9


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
        return _drawn_rows(self.weights, name, self._diagonals[name][1])

    def _cost(self, name: str, squared_errors: Tensor) -> float:
        return float((squared_errors.mean(0) @ self._diagonals[name][0].to(squared_errors.device)).nan_to_num())


def _drawn_rows(weights: ModelWeights, name: str, shares: Tensor | None) -> Tensor:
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
            costs |= {
                name: self._of_table(name, hessian, ids) for name, hessian in estimate.of_ends(self.formats).items()
            }
        by_rank = from_all_ranks({name: costs.get(name) or self._unmeasured(name) for name in self.formats})
        return {
            name: [sum(each) for each in zip(*(own[name] for own in by_rank), strict=True)] for name in self.formats
        }

    def _of_block(self, found: BlockHessians) -> Iterator[tuple[str, list[float]]]:
        for names in (*found.groups, *([name] for name in found.routed)):
            factors = _Factors(found.hessians[names[0]])
            for name in (name for name in names if found.held[name]):
                x, gradients = (torch.cat(parts) for parts in zip(*found.held[name], strict=True))
                squares = gradients.square()
                x, rows = x * squares.sum(1, keepdim=True).sqrt(), _drawn_rows(self.weights, name, squares.sum(0))
                left = _left_by_feedback(output_factors(found.hessians[name]))
                yield name, [left * _mean_sum((error @ x.T).square()) for error in self._errors(name, rows, factors)]

    def _of_table(self, name: str, hessian: Hessian, ids: Tensor) -> list[float]:
        """A row matters as often as its token comes. GPTQ has seen this text, and so looks better than it is."""
        assert hessian.inputs is not None
        counts = ids.bincount(minlength=len(self.weights.parameters[name])).float()
        is_by_token = self.weights.matrix_shape(name)[0] == len(counts)
        errors = self._errors(name, _drawn_rows(self.weights, name, counts if is_by_token else None), _Factors(hessian))
        optimism = (1 + min(len(hessian.inputs) / hessian.rows, 1)) ** 2
        return [optimism * _mean_sum(error @ hessian.inputs * error) for error in errors]

    def _unmeasured(self, name: str) -> list[float]:
        """A weight that no token reached, such as a rare expert, gets what bytes the others leave."""
        return [_TINY * 4.0 ** -resolve(format, "weight").bits for format in self.formats[name]]

    def _errors(self, name: str, rows: Tensor, factors: "_Factors") -> Iterator[Tensor]:
        rows = rows.to(self.walker.device)
        for number in (searched_type(resolve(format, "weight"), rows.shape[1]) for format in self.formats[name]):
            yield round_blocks(rows, number, factors[block_of(number)]).values() - rows


class _Factors(dict[int, Cholesky | None]):
    """An input Hessian, factorized for each size of block when that is first asked for."""

    def __init__(self, hessian: Hessian) -> None:
        self.hessian = hessian

    def __missing__(self, block: int) -> Cholesky | None:
        moment = self.hessian.inputs
        return self.setdefault(
            block, input_factors(None if moment is None else moment.clone(), self.hessian.rows, block)
        )


def _left_by_feedback(outputs: Cholesky | None) -> float:
    """Return the share of an error's cost that the later rows can't make up for."""
    if outputs is None:
        return 1
    diagonal = (outputs.spread.square() @ outputs.costs.unsqueeze(2)) * outputs.unit
    return float((outputs.costs.unsqueeze(2) * outputs.unit).sum() / diagonal.sum())


def _mean_sum(values: Tensor) -> float:
    return float(values.sum(1).mean().nan_to_num())
