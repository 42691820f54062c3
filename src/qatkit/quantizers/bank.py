"""The state of many activation quantizers in a few flat buffers, and its update at the end of a training step.

Each quantizer's own buffers are views of the flat ones, and one collective serves them all.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.formats.format import rule_of
from qatkit.formats.ranges import START_WEIGHT
from qatkit.formats.types import with_zero
from qatkit.kernels import reference
from qatkit.kernels.dispatch import backend_for, has_memory, is_traced
from qatkit.quantizers import anchors
from qatkit.quantizers.quantizer import UNSEEN, Quantizer, Range, empty_statistics
from qatkit.support.collectives import is_distributed, max_over_ranks


def _settings(quantizer: Quantizer) -> tuple[Any, ...]:
    return quantizer.format, quantizer.frozen, quantizer.qmin, quantizer.qmax


class Bank:
    """Activation quantizers that have the same format and device, so that one kernel can update them all.

    Attributes:
        kept: their buffers, stacked with a row for each quantizer.
        seen: their statistics of the current step, likewise.
        nothing: the row that ``seen`` is reset to after a step.
    """

    @torch.inference_mode(False)
    def __init__(self, quantizers: list[Quantizer]) -> None:
        self.quantizers = quantizers
        parts = zip(*((*q.range(), q.statistics()) for q in quantizers), strict=True)
        *kept, self.seen = (_joined(tensors) for tensors in parts)
        self.kept, self.nothing = Range(*kept), empty_statistics(self.seen.device)
        self._fingerprint = self._current_fingerprint()

    def _current_fingerprint(self) -> list[Any]:
        return [(quantizer.addresses(), _settings(quantizer)) for quantizer in self.quantizers]

    def is_current(self) -> bool:
        """Whether no buffer has been moved or replaced, and no setting changed, since the bank was made."""
        return self._current_fingerprint() == self._fingerprint


def _joined(tensors: Sequence[Any]) -> Any:
    if tensors[0] is None:
        return None
    flat = torch.stack([tensor.detach() for tensor in tensors])
    memory, size = flat.untyped_storage(), flat[0].nbytes
    for index, tensor in enumerate(tensors):
        # The tensor stays the object that DDP and averages of the model may hold. It gets a storage of its own on that
        # memory, since safetensors refuses tensors that share one.
        own = memory[index * size : (index + 1) * size]
        tensor.data = flat.new_empty(0).set_(own).view(tensor.shape) if has_memory(flat) else flat[index]
    return flat


def banks_of(quantizers: Sequence[Quantizer]) -> list[Bank]:
    alike: dict[tuple[Any, ...], list[Quantizer]] = defaultdict(list)
    for quantizer in quantizers:
        alike[*_settings(quantizer), quantizer.range().ends.device].append(quantizer)
    return list(map(Bank, alike.values()))


def reduce_statistics(seen: Tensor) -> Tensor:
    """Combine ``[N, 3]`` statistics over all ranks. The count of non-finite values is that of the worst rank."""
    flipped = max_over_ranks(torch.cat([-seen[:, :1], seen[:, 1:]], dim=1))
    return torch.cat([-flipped[:, :1], flipped[:, 1:]], dim=1)


@torch.no_grad()
def advance(banks: Sequence[Bank]) -> None:
    """Fold the statistics gathered since the last call into the ranges of these activation quantizers.

    Every quantizer takes part, whether this rank ran it or not, so the collective never depends on local data. Nothing
    here reads a value back from the device.
    """
    pending = [_local(bank) for bank in banks]
    if banks and is_distributed():
        everyones = reduce_statistics(torch.cat([rows.to(pending[0].device) for rows in pending]))
        parts = everyones.split(list(map(len, pending)))
        pending = [rows.to(own.device) for rows, own in zip(parts, pending, strict=True)]
    for bank, seen in zip(banks, pending, strict=True):
        if not _advance_fused(bank, seen):
            _advance(bank, seen)


def statistics_of(quantizers: Sequence[Quantizer]) -> Tensor | None:
    """Return a copy of what these activation quantizers have gathered in this step."""
    rows = [quantizer.statistics() for quantizer in quantizers]  # The layers of one model may lie on several devices.
    return torch.stack([row.to(rows[0].device) for row in rows]) if rows else None


@torch.no_grad()
def put_back_statistics(quantizers: Sequence[Quantizer], earlier: Tensor | None) -> None:
    """Undo a forward that failed: what it gathered, and any first range that it set."""
    for index, quantizer in enumerate(quantizers):
        seen = quantizer.statistics()
        seen.copy_(empty_statistics(seen.device) if earlier is None else earlier[index])
        if quantizer.range().counts[0] == 0 and seen[0] > seen[1]:
            quantizer.reset()


def _local(bank: Bank) -> Tensor:
    """Return this rank's contribution: its extremes or, on the first step of a searching rule, the range it found."""
    if not bank.quantizers[0].search:
        return bank.seen
    return torch.where(bank.kept.counts[:, :1] == UNSEEN, bank.seen, torch.cat([bank.kept.ends, bank.seen[:, 2:]], 1))


def _advance_fused(bank: Bank, seen: Tensor) -> bool:
    """Do what ``_advance`` does in one kernel, if the rule is a common one. Return whether it did."""
    sample, backend = bank.quantizers[0], backend_for(seen)
    rule, format = rule_of(sample.format), sample.format
    moves = rule.update is not None and not sample.frozen
    is_usual = (rule.update is None or format.range == "moving_minmax") and not rule.fixed and format.type == "int"
    if not is_usual or backend is reference or is_traced() or bank.kept.ends.dtype != torch.float32:
        return False
    numbers = 1 - format.decay, START_WEIGHT, sample.qmin, sample.qmax
    *kept, anchor = bank.kept
    return backend.advance(seen.contiguous(), bank.seen, kept, numbers, moves, bool(format.symmetric), anchor)


def _advance(bank: Bank, seen: Tensor) -> None:
    sample, (old, scales, zero_points, counts, kept, anchor) = bank.quantizers[0], bank.kept
    rule, (updates, nonfinite), (low, high, others) = rule_of(sample.format), counts.unbind(1), seen.unbind(1)
    has_data, first = (low <= high).unsqueeze(1), (updates <= 0).unsqueeze(1)
    batch = torch.stack(with_zero(low, high), dim=1)
    fresh = rule.remember(sample.format, batch)
    memory = fresh if kept is None else kept
    update = None if sample.frozen else rule.update
    anchored = batch if anchor is None else anchors.range_for_rule(anchor, batch)
    moved, remembered = (old, memory) if update is None else update(sample.format, old, anchored, memory)
    torch.where(has_data, torch.where(first, batch, moved), old, out=old)
    if kept is not None:
        torch.where(has_data, torch.where(first, fresh, remembered), kept, out=kept)
    updates.copy_(torch.where(has_data[:, 0], updates.clamp_min(0) + 1, updates))
    nonfinite += others.long()
    grid = sample.covering(*old.unbind(1))
    scales.copy_(grid.scale.masked_fill(updates == UNSEEN, 1.0))
    if grid.zero_point is not None:
        zero_points.copy_(grid.zero_point)
    bank.seen.copy_(bank.nothing)
