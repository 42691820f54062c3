"""What smoothing knows of the channels that enter a layer: their sizes in its input, and in its weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.recording.inputs import Inputs
from qatkit.run.padding import token_mask
from qatkit.run.runner import Handler
from qatkit.support.collectives import average_over_ranks, max_over_ranks
from qatkit.tuning.smoothing.pairs import Pair, Sink, channel_axis
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import LayerCall, Source, Walker


class InputStatistics:
    """A few numbers for each of one layer's inputs, gathered batch by batch.

    Attributes:
        peaks: ``[3, inputs]``: the greatest of −x, the greatest of x, and the greatest RMS that a batch had.
        energy: the sum of x² over all rows that are not padding. Each is first brought to a length of 1, or an
            attention sink would outweigh all the others.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.peaks = torch.zeros(3, width, dtype=torch.float32, device=device)
        self.energy = torch.zeros(width, dtype=torch.float32, device=device)

    def add(self, rows: Tensor, real: Tensor) -> None:
        """Take a batch as ``[rows, inputs]``. ``real`` is 1 for each row that counts, and 0 for padding."""
        squares = rows.square()
        self.energy += real @ (squares / squares.sum(1, keepdim=True)).nan_to_num_(0)
        self.peaks = torch.maximum(self.peaks, torch.stack([-rows.amin(0), rows.amax(0), squares.mean(0).sqrt()]))

    def share_among_ranks(self) -> None:
        """Give every rank the same numbers, so that all choose the same factors."""
        self.peaks = max_over_ranks(self.peaks)
        average_over_ranks([self.energy])

    def divide(self, factors: Tensor) -> None:
        """Follow an input that has been divided by ``factors``."""
        self.peaks, self.energy = self.peaks / factors, self.energy / factors.square()


def input_statistics(
    walker: Walker,
    source: Source,
    batches: list[Inputs],
    weights: set[Tensor],
    on_input: Callable[[Tensor, LayerCall, Tensor], None] = lambda weight, layer, x: None,
) -> dict[Tensor, InputStatistics]:
    """Run the float model, and return the statistics of the layers that have these weights.

    ``on_input`` is shown each of their inputs too, in float32, with the channels last.
    """
    found: dict[Tensor, InputStatistics] = {}

    def watch(layer: LayerCall) -> None:
        # A weight source computes with a copy, so the name comes first. A weight without a quantizer has none.
        weight = walker.weights.parameters.get(layer.name, next(iter(layer.call.weights()), None))
        if weight is None or weight not in weights or layer.experts is not None:
            return
        x = layer.input.float().nan_to_num(0, 0, 0).movedim(channel_axis(layer.call.kind, weight.dim()), -1)
        statistics = found.setdefault(weight, InputStatistics(x.shape[-1], x.device))
        if x.numel():
            statistics.add(x.reshape(-1, x.shape[-1]), token_mask(layer.masks, x).float())
        on_input(weight, layer, x)

    # A quantizer's transform changes the values that it rounds, so their sizes here would mislead.
    quantizers, sites = walker.engine.quantizers, walker.engine.plan.sites()
    plain = (site for site in sites if all(quantizers[name].transform is None for name in site.quantizers()))
    with walker.watching(source, {site.weight if any(site.weights) else site.name for site in plain}, watch) as watched:
        if isinstance(watched, Handler):
            for index, inputs in enumerate(batches):
                walker.run(inputs, watched, index=index)
        else:
            Walk(walker, batches, watched).finish(len(walker.spec.blocks))
    return found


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
