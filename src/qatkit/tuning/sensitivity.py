"""How far quantization moves a model's outputs: all of it together, or one layer alone."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.collectives import max_over_ranks
from qatkit.errors import QuantizationError
from qatkit.plan import Site
from qatkit.recording.calls import Call, tensors_in
from qatkit.recording.inputs import Inputs, device_of, evaluating
from qatkit.recording.record import keeping_buffers
from qatkit.run.engine import Engine, Runner
from qatkit.run.simulation import Simulation
from qatkit.tuning.batches import run_batch
from qatkit.tuning.snapshot import Snapshot

SAMPLE = 2**18
"""How many elements of each output of each batch a ``Probe`` keeps. A language model's logits take gigabytes."""


class _Only(Simulation):
    """Quantizes at the named sites alone. Switching quantizers off would not do, since layers share them."""

    def __init__(self, engine: Engine, training: bool, names: Collection[str]) -> None:
        super().__init__(engine, training=False)
        self.names = names

    def run_site(self, site: Site, call: Call) -> Any:
        return super().run_site(site, call) if site.name in self.names else call.run()


# Not a disabled engine: that lets nn.TransformerEncoder take its fast path, which returns zeros for padding.
_FLOAT = partial(_Only, names=())


def _outputs(engine: Engine, runner: Runner, inputs: Inputs, index: int) -> list[Tensor]:
    with engine.running(runner):
        result = run_batch(engine.root, inputs.copied(), index)
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]


def _sample(output: Tensor) -> Tensor:
    """Return the same few elements of any tensor of this size, scaled to stand for all in a sum of squares."""
    if output.numel() <= SAMPLE:
        return output.flatten().float().clone()
    places = torch.randint(output.numel(), (SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return output.take(places.to(output.device)).float() * math.sqrt(output.numel() / SAMPLE)


def _relative_error(engine: Engine, runs: Iterable[tuple[list[Tensor], list[Tensor]]]) -> float:
    """Return √(Σ(found − expected)² / Σexpected²), the greatest of any rank, so that all ranks decide alike."""
    noise = signal = 0.0
    with evaluating(engine.root), keeping_buffers(engine.root):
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
    runs = ((_outputs(engine, _FLOAT, x, i), _outputs(engine, engine.runner, x, i)) for i, x in enumerate(batches))
    return _relative_error(engine, runs)


class Probe:
    """A sample of the float model's outputs, against which other runs are measured.

    Attributes:
        has_signal: whether the model returned any finite floating-point number but zero.
    """

    def __init__(self, engine: Engine, batches: list[Inputs]) -> None:
        self._batches = batches
        with evaluating(engine.root), keeping_buffers(engine.root):
            self._expected = list(self._samples(engine, _FLOAT))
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
        runner = partial(_Only, names=names)
        return _relative_error(engine, zip(self._expected, self._samples(engine, runner), strict=True))

    def total_error(self, engine: Engine) -> float:
        """Return the relative RMS error with everything quantized."""
        return _relative_error(engine, zip(self._expected, self._samples(engine, engine.runner), strict=True))

    def _samples(self, engine: Engine, runner: Runner) -> Iterator[list[Tensor]]:
        for index, inputs in enumerate(self._batches):
            yield [_sample(output) for output in _outputs(engine, runner, inputs, index)]


@contextlib.contextmanager
def undone_if_worse(engine: Engine, batches: list[Inputs], part: nn.Module, *, slack: float = 1) -> Iterator[None]:
    """Put ``part`` of the model back if the block makes the outputs' error more than ``slack`` times as large."""
    probe, before = Probe(engine, batches), Snapshot(part)
    error = probe.total_error(engine)
    yield
    if probe.total_error(engine) > slack * error:
        before.restore()
