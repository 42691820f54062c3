"""Smoothing a model: find the pairs, gather their statistics, and give each the factors of a formula.

``equalize`` searches the formulas and writes the factors into the model. ``smoothing_factors`` takes one formula and
leaves the model alone, for a tuner that keeps it as its teacher.
"""

import torch
from torch import Tensor, nn

from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import device_of, named_tensors
from qatkit.support.collectives import max_over_ranks
from qatkit.support.progress import track
from qatkit.tuning.sensitivity import Probe
from qatkit.tuning.smoothing.factors import ChannelFactors
from qatkit.tuning.smoothing.formulas import mild_rms_ratio, rms_ratio
from qatkit.tuning.smoothing.pairs import Pair, find_pairs
from qatkit.tuning.smoothing.search import SAMPLED_BATCHES, best_factors, sample_layers
from qatkit.tuning.smoothing.statistics import channel_sizes, input_statistics
from qatkit.tuning.walker import Walker

_MOST_BATCHES, _BATCH_SHARE = 4, 8  # Without a search, one batch in so many gives the statistics.

_Edit = tuple[Pair, Tensor]


def smoothing_factors(walker: Walker, batches: list[Inputs], names: set[str]) -> ChannelFactors:
    """Return factors for the parameters in ``names``: the weights that are about to be rounded, and some vectors."""
    original = walker.weights.original
    factors = ChannelFactors(walker.weights.parameters, original, walker.device)
    count, free = min(max(len(batches) // _BATCH_SHARE, 1), _MOST_BATCHES), {factors.tensors[name] for name in names}
    inputs = input_statistics(walker, original, batches[:count], free)
    formula = rms_ratio if walker.weights.input_quantizers else mild_rms_ratio
    for statistics in inputs.values():
        statistics.share_among_ranks()
    with walker.without_adapters(), walker.engine.running(None):
        pairs = find_pairs(walker.model, batches[0].map(lambda tensor: tensor[:1, :3] if tensor.dim() == 2 else tensor))
    for pair in pairs:
        if all(tensor in inputs or (tensor.dim() == 1 and tensor in free) for tensor in pair.tensors):
            weights = [walker.to_device(original(factors.names[sink.tensor])) for sink in pair.sinks]
            sizes = channel_sizes(pair, [inputs[sink.tensor] for sink in pair.sinks], weights)
            wanted = formula(sizes.input_energy, sizes.weight_energy)
            factors.add(pair, factors.storable(wanted, [factors.names[tensor] for tensor, _ in pair.sources]))
    return factors


def equalize(engine: Engine, batches: list[Inputs], *, frozen_stay: bool = False) -> None:
    """Rescale channels wherever that leaves the float model as it is and lowers the error of the quantized layers.

    Call it in eval mode, in full precision and without gradients. Calibrate afterwards: the ranges no longer fit.
    """
    with engine.running(None):
        pairs = find_pairs(engine.root, batches[0])
    pairs = [pair for pair in pairs if not frozen_stay or all(tensor.requires_grad for tensor in pair.tensors)]
    layers, probe = sample_layers(engine, pairs, batches), Probe(engine, batches[:SAMPLED_BATCHES])
    # Without outputs to compare, a false pair would go unnoticed.
    pairs = [pair for pair in pairs if probe.has_signal and all(sink.tensor in layers for sink in pair.sinks)]
    edits = _Edits(engine.root, pairs)
    for pair in track(_on_all_ranks(engine, pairs), "Equalizing"):
        readers = [layers[sink.tensor] for sink in pair.sinks]
        producer = None if pair.producer is None else layers.get(pair.producer)
        if (factors := best_factors(pair, readers, producer)) is not None:
            edits.apply(pair, factors)
            for reader, sink in zip(readers, pair.sinks, strict=True):
                reader.divide_input(sink.per_input(factors))
    edits.keep_harmless(engine, probe)


def _on_all_ranks(engine: Engine, pairs: list[Pair]) -> list[Pair]:
    """Drop the pairs that another rank, whose batches have other shapes, did not find."""
    stored, found = [*engine.root.parameters(), *engine.root.buffers()], {id(p.sources[0].tensor) for p in pairs}
    missing = torch.tensor([float(id(tensor) not in found) for tensor in stored], device=device_of(engine.root))
    shared = {id(tensor) for tensor, lacks in zip(stored, max_over_ranks(missing).tolist(), strict=True) if not lacks}
    return [pair for pair in pairs if id(pair.sources[0].tensor) in shared]


class _Edits:
    """The factors that have been written into a model, with what it takes to undo them bit for bit."""

    def __init__(self, model: nn.Module, pairs: list[Pair]) -> None:
        self.tensors, self.changes = {tensor for pair in pairs for tensor in pair.tensors}, list[_Edit]()
        touched = {name: tensor for name, tensor in named_tensors(model).items() if tensor in self.tensors}
        before = {name: tensor.to("cpu", copy=True) for name, tensor in touched.items()}
        self.factors = ChannelFactors(touched, before.__getitem__, torch.device("cpu"))

    def apply(self, pair: Pair, factors: Tensor) -> None:
        self.factors.add(pair, factors)
        self.factors.write(pair.tensors)
        self.changes.append((pair, factors))

    def keep_only(self, changes: list[_Edit]) -> None:
        self.factors.by_tensor.clear()
        for change in changes:
            self.factors.add(*change)
        self.factors.write(self.tensors)

    def keep_harmless(self, engine: Engine, probe: Probe) -> None:
        """Undo the changes that moved the float outputs by more than rounding does, found by halving."""
        if not self.changes:
            return
        tolerance = max(1e-4, *(torch.finfo(tensor.dtype).eps for tensor in self.tensors))
        if probe.error(engine) <= tolerance:
            return
        kept: list[_Edit] = []
        pending = [self.changes]
        while pending:
            some = pending.pop()
            self.keep_only(kept + some)
            if probe.error(engine) <= tolerance:
                kept += some
            elif len(some) > 1:
                pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        self.keep_only(kept)
