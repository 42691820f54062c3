"""``choose_bits``: mixed precision, as one knapsack over the groups of layers and their options."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from torch import nn

from qatkit.deploy.exporting import float_size
from qatkit.models.reference import float_model, unknown
from qatkit.models.weights import has_block_scales
from qatkit.passes.recipe import Rule
from qatkit.recording.inputs import check_batches
from qatkit.run.engine import find_engine
from qatkit.support.errors import QuantizationError
from qatkit.support.sizes import as_bytes
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.allocation.costs import Costs, EstimatedCosts, MeasuredCosts, by_activations
from qatkit.tuning.allocation.evaluation import Evaluation
from qatkit.tuning.allocation.ladder import Damage, Loss, best_allocations, first_within, ladder_of, within_loss
from qatkit.tuning.allocation.options import Allocation, SearchSpace
from qatkit.tuning.allocation.stand_ins import StandIns, float_stand_in, int8_stand_in, without_warnings
from qatkit.tuning.batches import first_batches, tuning_modes
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.sensitivity import MOST_BATCHES, output_error

_TUNING_GAIN = 4  # At 8 bits, tuning leaves about a quarter of the squared error.


def choose_bits(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    size: float | str | None = None,
    error: float | None = None,
    max_loss: float | None = None,
    evaluate: Callable[[nn.Module], Any] | None = None,
    tune: Callable[[nn.Module], object] | None = None,
) -> list[Rule]:
    """Choose each layer's widths, and return rules for ``prepare(fresh_model, example, recipe, rules=...)``.

    The model is left as it was. Each layer is tried alone at each width, usually two, on the first 8 batches, with
    the weights from before any tuning. For the runtimes of language models, the damage is estimated from the
    Hessian instead, and no ``error`` can be asked for. For llama.cpp the choice is among ggml's types, and for MLX
    among its six widths.

    Args:
        model: a prepared model, whose recipe, target, rules and skips are kept, or a float one, for ``"int8"``.
        size: the most that the exported file may take: a fraction of the float size if at most 1, else bytes, or a
            string with a unit, such as ``"4.5GB"``. The widths with the least error within it are chosen.
        error: the most relative RMS error that the outputs may have against float after calibration, such as 0.05.
            The smallest file within it is chosen. Layers may stay in float for that.
        max_loss: the most by which the score may be below the float model's, in the unit of ``evaluate``. The smallest
            file within it is chosen. Activations may get wider for that and, last, layers may stay in float.
        evaluate: ``evaluate(model)`` gives a score, and higher is better. If it gives one for each sample, their mean
            counts, and a margin is kept for its standard error.
        tune: ``tune(model)`` does to a prepared candidate, in place, what you will do to yours, such as ``finetune``.
            Only a few are tried then. By default each is calibrated on the first 8 batches.

    Raises:
        QuantizationError: if no choice meets the budget. The message says what is reachable.
    """
    budget = _checked_budget(size, error, max_loss)
    if (max_loss is None) != (evaluate is None) or (tune is not None and max_loss is None):
        raise QuantizationError("choose_bits: max_loss needs evaluate, and evaluate and tune are only for max_loss")
    for name, function in (("evaluate", evaluate), ("tune", tune)):
        if function is not None and not callable(function):
            raise QuantizationError(f"choose_bits: {name} must be a function of a model, not {type(function).__name__}")
    with contextlib.ExitStack() as stack:
        if (engine := find_engine(model)) is None:
            rest = iter(check_batches(batches))
            if not (first := list(itertools.islice(rest, 1))):
                raise QuantizationError("choose_bits needs batches, but there were none (a generator is read once)")
            with without_warnings():
                engine, batches = int8_stand_in(model, first[0]), itertools.chain(first, rest)
        stack.enter_context(tuning_modes(engine, in_float32=has_block_scales(engine)))
        if not stack.enter_context(float_model(engine)):
            raise unknown("choose_bits", "load the float weights into the model first")
        if is_estimated := has_block_scales(engine):
            no_error = "its types are chosen for a size or a max_loss, and not for an error" if error else None
            if reason := why_not_blockwise(engine) or no_error:
                raise QuantizationError(f"choose_bits can't choose for this model, since {reason}")
        evaluation = evaluate and Evaluation(evaluate, float_stand_in(engine.root), budget)
        stack.enter_context(without_warnings())
        stack.enter_context(full_precision())
        stand_ins = StandIns(engine, first_batches(engine, batches, MOST_BATCHES, "choose_bits"))
        costs = EstimatedCosts(engine, stand_ins) if is_estimated else MeasuredCosts(stand_ins)
        if evaluation is not None:
            return _within_score(costs, evaluation, tune, budget)
        if size is None:
            assert isinstance(costs, MeasuredCosts)
            costs.space.allow_float()
            allocation = _within_error(costs, budget)
        else:
            whole = float_size(engine.root)
            most = int(budget * whole if budget <= 1 and not isinstance(size, str) else budget)
            _require_reachable(costs, repr(size) if isinstance(size, str) else f"{budget:.10g}", most, whole)
            (allocation,) = within_sizes(costs, [most], costs.damage)
        return stand_ins.all_rules(costs.space.rules(allocation))


def _checked_budget(size: Any, error: Any, max_loss: Any) -> float:
    given = [pair for pair in (("size", size), ("error", error), ("max_loss", max_loss)) if pair[1] is not None]
    if len(given) != 1:
        raise QuantizationError(
            "choose_bits takes exactly one of size (such as 0.2), error (such as 0.05) and max_loss (with evaluate)"
        )
    name, budget = given[0]
    budget = as_bytes("choose_bits: size", budget) if name == "size" and isinstance(budget, str) else budget
    is_number = isinstance(budget, Real) and not isinstance(budget, bool)
    if not is_number or not 0 <= budget < math.inf or (budget == 0 and name != "max_loss"):
        raise QuantizationError(f"choose_bits: {name} must be a positive, finite number, not {budget!r}")
    return float(budget)


def _require_reachable(costs: Costs, size: str, budget: int, float_bytes: int) -> None:
    overhead = costs.overhead(costs.space.smallest)
    if (least := costs.space.size(costs.space.smallest) + overhead) > budget:
        raise QuantizationError(
            f"choose_bits: size={size} allows {budget:,} bytes, but the smallest reachable file takes {least:,} "
            f"({math.ceil(1000 * least / float_bytes) / 1000} of the float size), of which {overhead:,} are the graph "
            "or the tokenizer, and what stays in float; raise size, or skip fewer layers"
        )


def within_sizes(costs: Costs, budgets: list[int], damage: Callable[[], Damage]) -> list[Allocation]:
    """Return the best allocation for each of some reachable sizes. ``damage`` is called once at most."""
    space, overhead_of = costs.space, functools.cache(lambda allocation: costs.overhead(list(allocation)))
    best = functools.cache(lambda: best_allocations(space, damage()))

    def within(budget: int) -> Allocation:
        overhead = overhead_of(tuple(space.smallest))
        for allocation in (each for some in (lambda: [space.largest], best) for each in reversed(some())):
            # Other formats may need a larger graph, so one that seems to fit is checked with its own overhead.
            if space.size(allocation) + overhead <= budget:
                overhead = overhead_of(tuple(allocation))
                if space.size(allocation) + overhead <= budget:
                    return allocation
        return space.smallest

    return [within(budget) for budget in budgets]


def _within_error(costs: MeasuredCosts, error: float) -> Allocation:
    space, damage, errors = costs.space, costs.damage(), list[float]()
    floats = [len(row) - 1 for row in damage]
    # prepare refuses a model with nothing quantized, so the last resort keeps the most harmless layer.
    _, group, option = min((cost, i, j) for i, row in enumerate(damage) for j, cost in enumerate(row[:-1]))
    last = [option if index == group else floating for index, floating in enumerate(floats)]
    ranked = (each for each in best_allocations(space, damage) if each not in (floats, last))
    ladder = ladder_of(space, damage, [*ranked, last])

    def share_of(allocation: Allocation) -> float:
        errors.append(output_error(costs.calibrated(allocation), costs.stand_ins.batches))
        return (errors[-1] / error) ** 2

    # The sum of the damage only says where to start. Runs of the whole model decide.
    start = next((index for index, rung in enumerate(ladder) if rung.damage <= error**2), len(ladder) - 1)
    if (found := first_within(ladder, share_of, start)) is None:
        raise QuantizationError(
            f"choose_bits: error={error:g} is out of reach; the least reachable is {min(errors) * 1.01:.3g}, with all "
            "layers but one in float. Raise error, or prepare the model with a recipe of more bits"
        )
    return found


def _within_score(
    costs: Costs, evaluation: Evaluation, tune: Callable[[nn.Module], object] | None, budget: float
) -> list[Rule]:
    stand_ins = costs.space.stand_ins

    def loss_of(rules: list[Rule], tune: Callable[[nn.Module], object] | None = tune) -> Loss:
        candidate = stand_ins.prepared(rules, shares_parameters=tune is None)
        (tune or stand_ins.calibrate)(candidate)
        return evaluation.loss_of(candidate)

    stages = stages_of(costs, costs.damage, lambda rules: loss_of(rules, None), budget, is_tuned=tune is not None)
    rules, loss = within_loss(stages, loss_of, budget, is_costly=tune is not None)
    if loss.share_of(budget) > 1:
        raise QuantizationError(
            f"choose_bits: max_loss={budget:g} is out of reach; with all layers but one in float, the score is still "
            f"{loss.points:.3g} below the float model's. Raise max_loss"
        )
    return rules


def stages_of(
    costs: Costs, damage: Callable[[], Damage], untuned: Callable[[list[Rule]], Loss], budget: float, *, is_tuned: bool
) -> Iterable[tuple[SearchSpace, Damage]]:
    """Return the stages for ``within_loss``. A language model has one, with this ``damage``.

    ``untuned`` gives the loss of a candidate that is only calibrated.
    """
    if isinstance(costs, EstimatedCosts):
        return [(costs.space, damage())]
    # Activations may take half of the budget, and leave the rest to the weights.
    allowed = budget / 2 * (_TUNING_GAIN if is_tuned else 1)
    return by_activations(costs.space.stand_ins, lambda rules: untuned(rules).points <= allowed)
