"""The smallest allocation within a loss. The damage puts the allocations in order, and a few real trials decide."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from qatkit.passes.recipe import Rule
from qatkit.tuning.allocation.knapsack import frontier
from qatkit.tuning.allocation.options import Allocation, SearchSpace

Damage = list[list[float]]
"""For each option of each group, a cost that adds up over the groups."""

_GUESSES = 3  # So many trials are placed by the damage, and any further ones by bisection.
_COSTLY_TRIALS = 4
_AIM = 0.85  # The share of the budget that a guess aims at. Each miss lowers it by this factor again.
_POWER = 0.8  # The loss grows about as this power of the damage, until two trials tell better.
_WORTH_A_TRIAL = 0.03  # The share of the size that a costly trial must promise to save.
_FIRST_SIZE = 1.01  # Over the least. The smallest layers do much damage in few bits, and save nearly nothing.
_TINY = 1e-30


class Loss(NamedTuple):
    """How far a model's score is below the float model's, and the standard error of that."""

    points: float
    error: float = 0.0

    def share_of(self, budget: float) -> float:
        """Return how much of a budget it takes. Two errors are kept free for other samples, but at most a third."""
        if self.points <= 0:
            return 0.0
        allowed = budget - min(budget / 3, 2 * self.error)
        return self.points / allowed if allowed and not math.isnan(self.points) else math.inf


class Rung(NamedTuple):
    """An allocation, with its bytes and its damage. A ladder is a list of them, from the smallest to the safest."""

    allocation: Allocation
    size: int
    damage: float


def best_allocations(space: SearchSpace, damage: Damage) -> list[Allocation]:
    """Return those that no other beats in both size and damage, smallest first."""
    pairs = zip(space.groups, damage, strict=True)
    return frontier([[(o.size, cost) for o, cost in zip(group.options, row, strict=True)] for group, row in pairs])


def ladder_of(space: SearchSpace, damage: Damage, allocations: Iterable[Allocation]) -> list[Rung]:
    def total(allocation: Allocation) -> float:
        return max(sum(row[index] for row, index in zip(damage, allocation, strict=True)), _TINY)

    return [Rung(allocation, space.size(allocation), total(allocation)) for allocation in allocations]


def first_within(
    ladder: list[Rung], share_of: Callable[[Allocation], float], start: int, *, is_costly: bool = False
) -> Allocation | None:
    """Return an allocation that takes at most the whole budget, while its smaller neighbour takes more.

    If trials are costly, this settles for one near that. None means that even the last rung takes more.
    """
    fails, holds, trying = -1, len(ladder), start
    trials: list[tuple[float, float]] = []
    while holds - fails > 1:
        trials.append((ladder[trying].damage, share := share_of(ladder[trying].allocation)))
        fails, holds = (fails, trying) if share <= 1 else (trying, holds)
        if len(trials) < _GUESSES:
            bearable = _bearable_damage(trials)
            trying = next((index for index, rung in enumerate(ladder) if rung.damage <= bearable), len(ladder))
        else:
            trying = holds if is_costly and holds == len(ladder) else (fails + holds) // 2
        if fails >= 0 and holds < len(ladder) and share in (0, math.inf):  # That says nothing of how far it is.
            trying = (fails + holds) // 2
        trying = min(max(trying, fails + 1), holds - 1)
        if is_costly and holds < len(ladder):
            saved = 1 - ladder[trying].size / ladder[holds].size
            if saved < _WORTH_A_TRIAL or len(trials) >= _COSTLY_TRIALS:
                break
    return ladder[holds].allocation if holds < len(ladder) else None


def _bearable_damage(trials: list[tuple[float, float]]) -> float:
    """Return the damage at which the loss should be a little under the budget, from each trial's damage and share."""
    (damage, share), power = trials[-1], _POWER
    if not 0 < share < math.inf:
        return 0 if share else math.inf
    earlier_damage, earlier_share = trials[0]
    if 0 < earlier_share < math.inf and earlier_damage != damage:
        power = min(max(math.log(share / earlier_share) / math.log(damage / earlier_damage), _POWER / 2), 2 * _POWER)
    aim = _AIM ** max(1, sum(each > 1 for _, each in trials))
    return damage * (aim / share) ** (1 / power)


def within_loss(
    stages: Iterable[tuple[SearchSpace, Damage]],
    loss_of: Callable[[list[Rule]], Loss],
    budget: float,
    *,
    is_costly: bool,
) -> tuple[list[Rule], Loss]:
    """Return the rules of the smallest file within a budget or, if there is none, of the last resort, and its loss.

    Each of the ``stages`` has wider activations, and is only tried if the widest weights of the one before miss. After
    the last, layers go to float. ``loss_of`` gets all the rules for ``prepare``, and never the same twice.
    """
    known = functools.cache(lambda rules: loss_of(list(rules)))

    def tried(space: SearchSpace, allocation: Allocation) -> tuple[list[Rule], Loss]:
        rules = space.stand_ins.all_rules(space.rules(allocation))
        return rules, known(tuple(rules))

    def search(space: SearchSpace, ladder: list[Rung], start: int) -> Allocation | None:
        return first_within(ladder, lambda each: tried(space, each)[1].share_of(budget), start, is_costly=is_costly)

    for turn, (space, damage) in enumerate(stages):
        ladder = ladder_of(space, damage, best_allocations(space, damage))
        start = len(ladder) - 1 if turn else _first_trial(ladder, space)
        if (found := search(space, ladder, start)) is not None:
            return tried(space, found)
    ladder = _with_floats(space, damage, ladder[-1].allocation)
    return tried(space, search(space, ladder, 0) or ladder[-1].allocation)


def _first_trial(ladder: list[Rung], space: SearchSpace) -> int:
    """The least width is often enough for an ordinary model. A language model's is ruined, and tells nothing."""
    least, most = ladder[0].size, ladder[-1].size
    size = (least + most) / 2 if space.target.is_for_language_models else _FIRST_SIZE * least
    return max(index for index, rung in enumerate(ladder) if rung.size <= size)


def _with_floats(space: SearchSpace, damage: Damage, widest: Allocation) -> list[Rung]:
    """Leave more and more groups in float, the most damaged first. ``prepare`` needs one that is quantized."""
    space.allow_float()
    allocations = [widest]
    for group in sorted(range(len(widest)), key=lambda group: -damage[group][widest[group]])[:-1]:
        allocations.append([*allocations[-1][:group], len(damage[group]), *allocations[-1][group + 1 :]])
    return ladder_of(space, [[*row, 0] for row in damage], allocations)
