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
from qatkit.tuning.allocation.costs import Costs, EstimatedCosts, MeasuredCosts
from qatkit.tuning.allocation.knapsack import frontier
from qatkit.tuning.allocation.options import Allocation, SearchSpace
from qatkit.tuning.allocation.stand_ins import StandIns, int8_stand_in, without_warnings
from qatkit.tuning.batches import first_batches
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.sensitivity import MOST_BATCHES, output_error


def choose_bits(
    model: nn.Module, batches: Iterable[Any], *, size: float | str | None = None, error: float | None = None
) -> list[Rule]:
    """Choose each layer's weight width, and return rules for ``prepare(fresh_model, example, recipe, rules=...)``.

    The model is left as it was. Each layer is tried alone at each width, usually two, on the first 8 batches, with
    the weights from before any tuning. For the runtimes of language models, the damage is estimated from the
    Hessian instead, and only a ``size`` can be asked for. For llama.cpp the choice is among ggml's types, and for MLX
    among its six widths.

    Args:
        model: a prepared model, whose recipe, target, rules and skips are kept, or a float one, for ``"int8"``.
        size: the most that the exported file may take: a fraction of the float size if at most 1, else bytes, or a
            string with a unit, such as ``"4.5GB"``. The widths with the least error within it are chosen.
        error: the most relative RMS error that the outputs may have against float after calibration, such as 0.05.
            The smallest file within it is chosen. Layers may stay in float for that.

    Raises:
        QuantizationError: if no choice meets the budget. The message says what is reachable.
    """
    if (size is None) == (error is None):
        raise QuantizationError("choose_bits takes exactly one of size (such as 0.2) and error (such as 0.05)")
    name, budget = ("error", error) if size is None else ("size", size)
    budget = as_bytes("choose_bits: size", budget) if name == "size" and isinstance(budget, str) else budget
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise QuantizationError(f"choose_bits: {name} must be a positive, finite number, not {budget!r}")
    with without_warnings(), full_precision(), contextlib.ExitStack() as stack:
        if (engine := find_engine(model)) is None:
            rest = iter(check_batches(batches))
            if not (first := list(itertools.islice(rest, 1))):
                raise QuantizationError("choose_bits needs batches, but there were none (a generator is read once)")
            engine, batches = int8_stand_in(model, first[0]), itertools.chain(first, rest)
        if not stack.enter_context(float_model(engine)):
            raise unknown("choose_bits", "load the float weights into the model first")
        if is_estimated := has_block_scales(engine):
            only_sizes = "its types are chosen for a size, and not for an error" if size is None else None
            if reason := why_not_blockwise(engine) or only_sizes:
                raise QuantizationError(f"choose_bits can't choose for this model, since {reason}")
        stand_ins = StandIns(engine, first_batches(engine, batches, MOST_BATCHES, "choose_bits"))
        costs = EstimatedCosts(engine, stand_ins) if is_estimated else MeasuredCosts(stand_ins, size is None)
        if size is None:
            assert isinstance(costs, MeasuredCosts)
            allocation = _within_error(costs, float(budget))
        else:
            whole = float_size(engine.root)
            most = int(budget * whole if float(budget) <= 1 and not isinstance(size, str) else budget)
            _require_reachable(costs, repr(size) if isinstance(size, str) else f"{float(budget):.10g}", most, whole)
            (allocation,) = within_sizes(costs, [most], costs.damage)
        return stand_ins.all_rules(costs.space.rules(allocation))


def _best_allocations(space: SearchSpace, damage: list[list[float]]) -> list[Allocation]:
    """Return those that no other beats in both size and damage, smallest first."""
    pairs = zip(space.groups, damage, strict=True)
    return frontier([[(o.size, cost) for o, cost in zip(group.options, row, strict=True)] for group, row in pairs])


def _require_reachable(costs: Costs, size: str, budget: int, float_bytes: int) -> None:
    overhead = costs.overhead(costs.space.smallest)
    if (least := costs.space.size(costs.space.smallest) + overhead) > budget:
        raise QuantizationError(
            f"choose_bits: size={size} allows {budget:,} bytes, but the smallest reachable file takes {least:,} "
            f"({math.ceil(1000 * least / float_bytes) / 1000} of the float size), of which {overhead:,} are the graph "
            "or the tokenizer, and what stays in float; raise size, or skip fewer layers"
        )


def within_sizes(costs: Costs, budgets: list[int], damage: Callable[[], list[list[float]]]) -> list[Allocation]:
    """Return the best allocation for each of some reachable sizes. ``damage`` is called once at most."""
    space, overhead_of = costs.space, functools.cache(lambda allocation: costs.overhead(list(allocation)))
    best = functools.cache(lambda: _best_allocations(space, damage()))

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
    damage = costs.damage()
    floats = [len(row) - 1 for row in damage]
    # prepare refuses a model with nothing quantized, so the last resort keeps the most harmless layer.
    _, group, option = min((cost, i, j) for i, row in enumerate(damage) for j, cost in enumerate(row[:-1]))
    last = [option if index == group else floating for index, floating in enumerate(floats)]
    ranked = [*(each for each in _best_allocations(costs.space, damage) if each not in (floats, last)), last]
    predicted = (sum(row[index] for row, index in zip(damage, each, strict=True)) for each in ranked)
    # The sum of the damage only says where to start. Runs of the whole model decide, by bisection.
    trying = next((i for i, cost in enumerate(predicted) if cost <= error**2), len(ranked) - 1)
    fails, holds, least = -1, len(ranked), math.inf
    while holds - fails > 1:
        found = output_error(costs.calibrated(ranked[trying]), costs.stand_ins.batches)
        fails, holds = (fails, trying) if found <= error else (trying, holds)
        trying, least = (fails + holds) // 2, min(least, found)
    if holds == len(ranked):
        raise QuantizationError(
            f"choose_bits: error={error:g} is out of reach; the least reachable is {least * 1.01:.3g}, with all "
            "layers but one in float. Raise error, or prepare the model with a recipe of more bits"
        )
    return ranked[holds]
