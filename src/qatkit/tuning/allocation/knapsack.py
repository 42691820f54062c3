"""The multiple-choice knapsack: one option per item, trading total size against total cost."""

from collections.abc import Sequence

import numpy as np

POINTS = 4096
"""Up to this many trade-offs the frontier is exact. Beyond, it keeps the cheapest in each of as many bins of size."""


def frontier(items: Sequence[Sequence[tuple[int, float]]]) -> list[list[int]]:
    """Return the choices that no other beats in both size and cost, smallest first.

    Each item lists its options as (size, cost), and a choice holds the index of one option for each item.
    """
    sizes, costs = np.zeros(1, np.int64), np.zeros(1)
    steps = []
    for options in items:
        sizes = np.add.outer(sizes, [size for size, _ in options]).ravel()
        costs = np.add.outer(costs, [cost for _, cost in options]).ravel()
        order = np.lexsort((costs, sizes))
        kept = order[np.r_[True, costs[order][1:] < np.minimum.accumulate(costs[order])[:-1]]]
        if len(kept) > POINTS:
            # Rounding up leaves the smallest a bin of its own, so the tightest budget stays reachable.
            bins = np.ceil((sizes[kept] - sizes[kept[0]]) / np.ptp(sizes[kept]) * POINTS)
            kept = kept[np.r_[bins[1:] != bins[:-1], True]]
        sizes, costs = sizes[kept], costs[kept]
        steps.append(np.divmod(kept, len(options)))
    points, columns = np.arange(len(sizes)), []
    for earlier, option in reversed(steps):
        columns.append(option[points])
        points = earlier[points]
    choices: list[list[int]] = np.stack(columns[::-1], axis=1).tolist()
    return choices
