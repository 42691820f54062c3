"""Running the float file and the quantized ones side by side."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy import signature
from qatkit.errors import QuantizationError, first_line
from qatkit.jobs import sessions
from qatkit.jobs.dataset import Dataset
from qatkit.jobs.loading.preprocessing import Task
from qatkit.progress import track
from qatkit.recording.inputs import as_inputs

_ROUNDS = 9


@dataclass(frozen=True, kw_only=True)
class Score:
    """One file's row. What does not apply to the model or the data is None.

    Attributes:
        agreement: the share of predictions, or of next tokens, that are the float file's.
        cosine: the mean similarity of its embeddings to the float file's.
        snr: in dB, against the float file's outputs.
        size: in bytes, or 0 for a model that was not written.
        latency_ms: the median for one sample.
    """

    accuracy: float | None = None
    perplexity: float | None = None
    agreement: float | None = None
    cosine: float | None = None
    snr: float | None = None
    size: int
    latency_ms: float


class _Means:
    """Running means, by name."""

    def __init__(self) -> None:
        self.sums, self.counts = dict[str, float](), Counter[str]()

    def add(self, name: str, values: Tensor) -> None:
        self.sums[name] = self.sums.get(name, 0) + float(values.float().sum())
        self.counts[name] += values.numel()

    def __getitem__(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if self.counts[name] else None


def _add(means: _Means, kind: Task, output: Tensor, reference: Tensor, truth: Tensor) -> None:
    means.add("signal", torch.linalg.vector_norm(reference).square())
    means.add("noise", torch.dist(output, reference).square())
    if kind == "sentence encoder":
        means.add("cosine", F.cosine_similarity(output, reference, dim=-1))
    elif output.dim() > 1 and output.shape[1] > 1:
        means.add("agreement", output.argmax(1) == reference.argmax(1))
        known = truth >= 0
        if kind == "language model":
            means.add("surprise", F.cross_entropy(output, truth, reduction="none"))
        elif known.any():
            means.add("accuracy", output.argmax(1)[known] == truth[known])


def _score(means: _Means, size: int, seconds: float) -> Score:
    signal, noise, surprise = means["signal"], means["noise"], means["surprise"]
    return Score(
        accuracy=means["accuracy"],
        perplexity=None if surprise is None else math.exp(min(surprise, 700)),
        agreement=means["agreement"],
        cosine=means["cosine"],
        snr=10 * math.log10(signal / noise) if signal and noise and math.isfinite(noise) else None,
        size=size,
        latency_ms=1e3 * seconds,
    )


def compare(
    files: dict[str, tuple[Path, int]], dataset: Dataset, outputs: dict[str, int], runtime: str
) -> dict[str, Score]:
    """Score files, given with their sizes, of which one is called "float". ``outputs`` has each label's output."""
    batches, loaded = dataset.scoring, dataset.scoring.loaded

    def feeds(batch: Any) -> dict[str, Tensor]:
        inputs = as_inputs(batch)
        return dict(zip(signature.input_names(loaded.model, inputs), inputs.tensors(), strict=True))

    def run(name: str, named: dict[str, Tensor]) -> Tensor:
        try:
            return torch.from_numpy(opened[name](sessions.feeds(named)))
        except Exception as error:
            raise QuantizationError(f"the {name} file failed on a batch of the data ({first_line(error)})") from error

    opened = {name: sessions.open_session(path, runtime) for name, (path, _) in files.items()}
    means = {name: _Means() for name in files}
    for batch, labels in track(batches.labelled(), "Scoring", len(batches)):
        named = feeds(batch)
        results = {name: run(name, named) for name in files}
        truth = torch.tensor([outputs.get(label or "", -1) for label in labels])
        if loaded.kind == "language model":
            ids = next(iter(named.values()))
            real = named.get("attention_mask", torch.ones_like(ids))[:, 1:].bool()
            results, truth = {name: logits[:, :-1][real] for name, logits in results.items()}, ids[:, 1:][real]
        elif results["float"].squeeze().dim() <= 1 + (len(labels) > 1):  # Such as [N, classes, 1, 1], or squeezed.
            results = {name: output.reshape(len(labels), -1) for name, output in results.items()}
        for name, output in results.items():
            _add(means[name], loaded.kind, output, results["float"], truth)
    seconds = sessions.latencies(opened, feeds(batches.encode(batches.samples[:1])), rounds=_ROUNDS)
    return {name: _score(means[name], size, seconds[name]) for name, (_, size) in files.items()}
