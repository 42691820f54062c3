"""Move the ranges of many quantizers one step on, after one collective."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from qatkit.collectives import max_over_ranks
from qatkit.formats.format import Format, rule_of
from qatkit.formats.types import with_zero
from qatkit.quantizers.quantizer import UNSEEN, Quantizer, empty_statistics
from qatkit.torch_internals import copy_each


def reduce_statistics(seen: Tensor) -> Tensor:
    """Combine ``[N, 3]`` statistics over all ranks. The count of non-finite values is that of the worst rank."""
    flipped = max_over_ranks(torch.cat([-seen[:, :1], seen[:, 1:]], dim=1))
    return torch.cat([-flipped[:, :1], flipped[:, 1:]], dim=1)


@torch.no_grad()
def advance(quantizers: Sequence[Quantizer]) -> None:
    """Fold the statistics gathered since the last call into the ranges of these activation quantizers.

    Every quantizer takes part, whether this rank ran it or not, so the collective never depends on local data. Nothing
    here reads a value back from the device.
    """
    if not quantizers:
        return
    pending = [quantizer.statistics() for quantizer in quantizers]
    seen = reduce_statistics(_stacked([_local(q, row) for q, row in zip(quantizers, pending, strict=True)]))
    copy_each(pending, [empty_statistics(seen.device)] * len(pending))
    alike: dict[tuple[Format, bool, torch.device], list[int]] = defaultdict(list)
    for index, quantizer in enumerate(quantizers):
        alike[quantizer.format, quantizer.frozen, pending[index].device].append(index)
    for indices in alike.values():
        rows = seen if len(alike) == 1 else torch.stack([seen[index] for index in indices])
        _advance_alike([quantizers[index] for index in indices], rows.to(pending[indices[0]].device))


def statistics_of(quantizers: Sequence[Quantizer]) -> Tensor | None:
    """Return a copy of what these activation quantizers have gathered in this step."""
    return _stacked([quantizer.statistics() for quantizer in quantizers]) if quantizers else None


@torch.no_grad()
def put_back_statistics(quantizers: Sequence[Quantizer], earlier: Tensor | None) -> None:
    """Undo a forward that failed: what it gathered, and any first range that it set."""
    for index, quantizer in enumerate(quantizers):
        seen = quantizer.statistics()
        seen.copy_(empty_statistics(seen.device) if earlier is None else earlier[index])
        if quantizer.range().counts[0] == 0 and seen[0] > seen[1]:
            quantizer.reset()


def _stacked(rows: list[Tensor]) -> Tensor:
    """The layers of one model may lie on several devices."""
    device = rows[0].device
    return torch.stack([row if row.device == device else row.to(device) for row in rows])


def _local(quantizer: Quantizer, seen: Tensor) -> Tensor:
    """Return what this rank puts forward: the extremes, or the range that it found if the rule searches for one."""
    if not quantizer.search:
        return seen
    kept = quantizer.range()
    return torch.where(kept.counts[0] == UNSEEN, seen, torch.cat([kept.ends, seen[2:]]))


def _advance_alike(quantizers: list[Quantizer], seen: Tensor) -> None:
    sample, rule = quantizers[0], rule_of(quantizers[0].format)
    ends, scales, zero_points, counts, memories = zip(*(quantizer.range() for quantizer in quantizers), strict=True)
    old, (updates, nonfinite) = torch.stack(ends), torch.stack(counts).unbind(1)
    has_data, first = seen[:, 0] <= seen[:, 1], updates <= 0
    batch = torch.stack(with_zero(seen[:, 0], seen[:, 1]), dim=1)
    fresh = rule.remember(sample.format, batch)
    memory = fresh if memories[0] is None else torch.stack(memories)
    update = None if sample.frozen else rule.update
    moved, remembered = (old, memory) if update is None else update(sample.format, old, batch, memory)

    def choose(kept: Tensor, started: Tensor, continued: Tensor) -> Tensor:
        return torch.where(has_data[:, None], torch.where(first[:, None], started, continued), kept)

    ranges = choose(old, batch, moved)
    updates = torch.where(has_data, updates.clamp_min(0) + 1, updates)
    grid = sample.covering(ranges[:, 0], ranges[:, 1])
    copy_each(ends, ranges.unbind())
    copy_each(scales, torch.where(updates == UNSEEN, 1.0, grid.scale).unbind())
    copy_each(counts, torch.stack([updates, nonfinite + seen[:, 2].long()], dim=1).unbind())
    if grid.zero_point is not None:
        copy_each(zero_points, grid.zero_point.int().unbind())
    if memories[0] is not None:
        copy_each(memories, choose(memory, fresh, remembered).unbind())
