"""What smoothing knows of the channels that enter a layer: their sizes in its input, and in its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.support.collectives import average_over_ranks, max_over_ranks
from qatkit.tuning.smoothing.pairs import Pair, Sink


class InputStatistics:
    """A few numbers for each of one layer's inputs, gathered batch by batch.

    Attributes:
        peaks: ``[3, inputs]``: the greatest of −x, the greatest of x, and the greatest RMS that a batch had.
        energy: the sum of x² over all rows that are not padding.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.peaks = torch.zeros(3, width, dtype=torch.float32, device=device)
        self.energy = torch.zeros(width, dtype=torch.float32, device=device)

    def add(self, rows: Tensor, real: Tensor | None = None) -> None:
        """Take a batch as ``[rows, inputs]``. ``real`` is 1 for each row that counts, and 0 for padding."""
        squares = rows.square()
        self.energy += squares.sum(0) if real is None else real @ squares
        self.peaks = torch.maximum(self.peaks, torch.stack([-rows.amin(0), rows.amax(0), squares.mean(0).sqrt()]))

    def share_among_ranks(self) -> None:
        """Give every rank the same numbers, so that all choose the same factors."""
        self.peaks = max_over_ranks(self.peaks)
        average_over_ranks([self.energy])

    def divide(self, factors: Tensor) -> None:
        """Follow an input that has been divided by ``factors``."""
        self.peaks, self.energy = self.peaks / factors, self.energy / factors.square()


class ChannelSizes(NamedTuple):
    """All that a formula reads of a pair: one number for each channel.

    Attributes:
        input_peak: the greatest magnitude in the input. ``input_energy`` is the sum of its squares.
        weight_peak: the greatest magnitude among the weights that read the channel, and ``weight_energy`` likewise.
        producer_peak: the greatest among the weights that make the channel, if one scale serves that whole tensor.
    """

    input_peak: Tensor
    input_rms: Tensor
    input_energy: Tensor
    weight_peak: Tensor
    weight_energy: Tensor
    producer_peak: Tensor | None = None


def channel_sizes(pair: Pair, inputs: list[InputStatistics], weights: list[Tensor]) -> ChannelSizes:
    """Combine the statistics and the float32 weights of the pair's sinks, on the device of the first."""

    def by_channel(per_input: list[Tensor]) -> Tensor:
        """Return ``[channels, n]``, with the inputs of all sinks that belong to each channel."""
        return torch.cat([values.to(weights[0].device).reshape(pair.channels, -1) for values in per_input], 1)

    grouped = [_by_input(sink, weight) for sink, weight in zip(pair.sinks, weights, strict=True)]
    return ChannelSizes(
        input_peak=by_channel([seen.peaks[:2].amax(0) for seen in inputs]).amax(1),
        input_rms=by_channel([seen.peaks[2] for seen in inputs]).amax(1),
        input_energy=by_channel([seen.energy for seen in inputs]).amax(1),
        weight_peak=by_channel([weight.abs().amax((1, 3)) for weight in grouped]).amax(1),
        weight_energy=by_channel([weight.square().sum((1, 3)) for weight in grouped]).sum(1),
    )


def _by_input(sink: Sink, weight: Tensor) -> Tensor:
    """Return the weight as ``[groups, outputs of a group, inputs of a group, positions of the kernel]``."""
    weight = weight.movedim(sink.axis, 1)
    groups = sink.width // weight.shape[1]
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
