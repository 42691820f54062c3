"""Running the float file and the quantized ones side by side."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy import signature
from qatkit.errors import explained
from qatkit.jobs import sessions
from qatkit.jobs.dataset import Batches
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

    def as_data(self) -> dict[str, float | None]:
        return {key: value if value is not None and math.isfinite(value) else None for key, value in vars(self).items()}


def _measures(kind: Task, output: Tensor, reference: Tensor, truth: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield, by name, the values of one batch that are averaged over all."""
    yield "signal", torch.linalg.vector_norm(reference).square()
    yield "noise", torch.dist(output, reference).square()
    if kind == "sentence encoder":
        yield "cosine", F.cosine_similarity(output, reference, dim=-1)
    elif output.dim() > 1 and output.shape[1] > 1:
        yield "agreement", output.argmax(1) == reference.argmax(1)
        if kind == "language model":
            yield "loss", F.cross_entropy(output, truth, reduction="none")
        elif (known := truth >= 0).any():
            yield "accuracy", output.argmax(1)[known] == truth[known]


def _score(sums: dict[str, np.ndarray], size: int, seconds: float) -> Score:
    means = {name: float(total / count) for name, (total, count) in sums.items() if count}
    signal, noise, loss = means.pop("signal"), means.pop("noise"), means.pop("loss", None)
    snr = 10 * math.log10(signal / noise) if signal and noise and math.isfinite(noise) else None
    perplexity = None if loss is None else math.exp(min(loss, 700))
    return Score(**means, perplexity=perplexity, snr=snr, size=size, latency_ms=1e3 * seconds)


def compare(
    files: dict[str, tuple[Path, int]], batches: Batches, outputs: dict[str, int], target: str
) -> dict[str, Score]:
    """Score files, given with their sizes, of which one is called "float". ``outputs`` has each label's output."""
    loaded = batches.loaded

    def feeds(batch: Any) -> dict[str, Tensor]:
        return dict(signature.named_inputs(loaded.model, as_inputs(batch)))

    def run(name: str, named: dict[str, Tensor]) -> Tensor:
        with explained(f"the {name} file failed on a batch of the data"):
            return torch.from_numpy(opened[name](sessions.feeds(named)))

    opened = {name: sessions.open_session(path, target) for name, (path, _) in files.items()}
    sums = {name: defaultdict[str, np.ndarray](lambda: np.zeros(2)) for name in files}  # Each with its count.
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
            for measure, values in _measures(loaded.kind, output, results["float"], truth):
                sums[name][measure] += float(values.float().sum()), values.numel()
    seconds = sessions.latencies(opened, feeds(batches.encode(batches.samples[:1])), rounds=_ROUNDS)
    return {name: _score(sums[name], size, seconds[name]) for name, (_, size) in files.items()}
