"""How far quantization moves a model's outputs: all of it together, or one layer alone."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from qatkit.models.reference import float_model
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.padding import output_masks, without_padding
from qatkit.run.runner import FLOAT, Handler
from qatkit.run.simulation import SIMULATE, Simulate
from qatkit.snapshots import Snapshot, device_of, evaluating
from qatkit.support.collectives import max_over_ranks
from qatkit.support.errors import QuantizationError
from qatkit.tuning.batches import run_batch

MOST_BATCHES = 8
"""On how many batches ``choose_bits`` and ``report`` measure."""

WORST = 1e6
"""Stands for an infinite error, which would make all sums of errors equal."""

SAMPLE = 2**18
"""How many elements of each output of each batch a ``Probe`` keeps. A language model's logits take gigabytes."""


def _outputs(engine: Engine, handler: Handler, inputs: Inputs, index: int) -> list[Tensor]:
    # The float model, too, runs under a handler. Without one nn.TransformerEncoder returns zeros for padding.
    with engine.running(handler):
        result = run_batch(engine.root, inputs, index)
    masks = output_masks(engine.root, inputs)
    return [without_padding(masks, tensor) for tensor in tensors_in(result) if tensor.is_floating_point()]


def _sample(output: Tensor) -> Tensor:
    """Return the same few elements of any tensor of this size, scaled to stand for all in a sum of squares."""
    if output.numel() <= SAMPLE:
        return output.flatten().float().clone()
    places = torch.randint(output.numel(), (SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return output.flatten()[places.to(output.device)].float() * math.sqrt(output.numel() / SAMPLE)


def _relative_error(engine: Engine, runs: Iterable[tuple[list[Tensor], list[Tensor]]]) -> float:
    """Return √(Σ(found − expected)² / Σexpected²), the greatest of any rank, so that all ranks decide alike."""
    noise = signal = 0.0
    with evaluating(engine.root):
        for expected, found in runs:
            if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
                noise = math.inf
                continue
            for ours, theirs in zip(expected, found, strict=True):
                counts = ours.abs() < torch.finfo(torch.float32).max ** 0.25  # Neither a masked logit nor NaN.
                noise += float(torch.where(counts, theirs.float() - ours.float(), 0).square().sum())
                signal += float(torch.where(counts, ours.float(), 0).square().sum())
    error = 0.0 if noise == 0 else math.sqrt(noise / signal) if signal and math.isfinite(noise) else math.inf
    return float(max_over_ranks(torch.tensor(error, dtype=torch.float32, device=device_of(engine.root))))


def output_error(engine: Engine, batches: list[Inputs]) -> float:
    """Return the relative RMS error of the whole quantized model, over every element of its float outputs."""
    runs = ((_outputs(engine, FLOAT, x, i), _outputs(engine, SIMULATE, x, i)) for i, x in enumerate(batches))
    return _relative_error(engine, runs)


class Probe:
    """A sample of the float model's outputs, against which other runs are measured.

    Attributes:
        has_signal: whether the model returned any finite floating-point number but zero.
    """

    def __init__(self, engine: Engine, batches: list[Inputs]) -> None:
        self._batches = batches
        with evaluating(engine.root), float_model(engine):
            self._expected = list(self._samples(engine, FLOAT))
        self.has_signal = any(bool((x.isfinite() & (x != 0)).any()) for outputs in self._expected for x in outputs)

    def require_signal(self) -> None:
        if not self.has_signal:
            raise QuantizationError(
                "the model returned no finite floating-point values but zero on these batches, so there is no error to "
                "measure; pass real inputs, and a model that returns its scores"
            )

    def error(self, engine: Engine, layers: Collection[str] = ()) -> float:
        """Return the relative RMS error with only the sites named in ``layers`` quantized: inputs, weights, result.

        ``engine`` may belong to another preparation of the same model. It takes one forward per batch.
        """
        results = {site.result for site in engine.plan.sites() if site.name in layers and site.result}
        names = {*layers, *(site.name for site in engine.plan.sites() if site.output in results)}
        return _relative_error(engine, zip(self._expected, self._samples(engine, Simulate(names)), strict=True))

    def total_error(self, engine: Engine) -> float:
        """Return the relative RMS error with everything quantized."""
        return _relative_error(engine, zip(self._expected, self._samples(engine, SIMULATE), strict=True))

    def _samples(self, engine: Engine, handler: Handler) -> Iterator[list[Tensor]]:
        for index, inputs in enumerate(self._batches):
            yield [_sample(output) for output in _outputs(engine, handler, inputs, index)]


@contextlib.contextmanager
def undone_if_worse(engine: Engine, batches: list[Inputs], part: nn.Module, *, slack: float = 1) -> Iterator[None]:
    """Put ``part`` of the model back if the block makes the outputs' error more than ``slack`` times as large."""
    probe, before = Probe(engine, batches), Snapshot(part)
    error = probe.total_error(engine)
    yield
    if probe.total_error(engine) > slack * error:
        before.restore()
