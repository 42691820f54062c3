"""Running the float file and the quantized ones side by side."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze import layouts, signature
from qatkit.jobs.dataset import Batches
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.scoring import decoding, sessions
from qatkit.jobs.scoring.measures import Seen
from qatkit.recording.inputs import as_inputs
from qatkit.snapshots import device_of
from qatkit.support.errors import explained
from qatkit.support.progress import track

_ROUNDS, _WRITTEN_TOKENS = 9, 128


@dataclass(frozen=True, kw_only=True)
class Score:
    """One file's row. What does not apply to the model or the data is None.

    Attributes:
        agreement: the share of predictions, of next tokens or of words that are the float file's.
        minority_agreement: likewise, where the float file predicts another class than its most common one.
        cosine: the mean similarity of its embeddings to the float file's.
        correlation: Spearman's, with the float file's scores.
        snr: in dB, against the float file's outputs.
        size: in bytes, or 0 for a model that was not written.
        latency_ms: the median for one sample.
    """

    accuracy: float | None = None
    perplexity: float | None = None
    f1: float | None = None
    ndcg: float | None = None
    bleu: float | None = None
    rouge_l: float | None = None
    wer: float | None = None
    agreement: float | None = None
    minority_agreement: float | None = None
    cosine: float | None = None
    correlation: float | None = None
    snr: float | None = None
    size: int
    latency_ms: float

    def as_data(self) -> dict[str, float | None]:
        return {key: value if value is not None and math.isfinite(value) else None for key, value in vars(self).items()}


def _opened(path: Path, loaded: LoadedModel, target: str) -> Callable[[dict[str, Tensor]], list[Tensor]]:
    """Return the function from a batch to the outputs that its task scores."""
    task = loaded.task
    if task.writes:
        names = layouts.ENCODER, layouts.DECODER, layouts.WITH_PAST
        graphs = {name: sessions.open_graph(path / name, target) for name in names}
        return lambda batch: [decoding.greedy(graphs, loaded.model, batch, _WRITTEN_TOKENS)]
    path = path / layouts.WHOLE if path.is_dir() else path
    if task.outputs:
        graph = sessions.open_graph(path, target)
        return lambda batch: list(map(graph(batch).__getitem__, task.outputs))
    session = sessions.open_session(path, target)
    return lambda batch: [torch.from_numpy(session(sessions.feeds(batch)))]


def _in_pytorch(model: nn.Module, loaded: LoadedModel) -> Callable[[dict[str, Tensor], Any], list[Tensor]]:
    """Likewise for a prepared model, which also gets the batch as its preprocessing made it."""
    task, device = loaded.task, device_of(model)

    def run(inputs: dict[str, Tensor], batch: Any) -> list[Tensor]:
        given = as_inputs(batch).map(lambda tensor: tensor.to(device, copy=True))
        with torch.no_grad(), device:
            if task.writes:
                return [decoding.greedy(decoding.in_pytorch(model), model, given.kwargs, _WRITTEN_TOKENS).cpu()]
            outputs = dict(signature.named_outputs(given.call(model), list(inputs)))
        return [outputs[name].cpu() for name in task.outputs or list(outputs)[:1]]

    return run


def _without_padding(output: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    mask = inputs.get("attention_mask")
    return output[mask.bool()] if mask is not None and output.dim() > 2 and output.shape[:2] == mask.shape else output


def compare(
    files: dict[str, tuple[Path, int]], batches: Batches, target: str, calibrated: nn.Module | None = None
) -> dict[str, Score]:
    """Score files or folders, given with their sizes, of which one is called "float".

    A ``calibrated`` model runs in PyTorch. Its file would have the shapes, and so the size and speed, of the last one.
    """
    loaded, measure = batches.loaded, batches.loaded.task.measure

    def feeds(batch: Any) -> dict[str, Tensor]:
        return dict(signature.named_inputs(loaded.model, as_inputs(batch)))

    opened = {name: _opened(path, loaded, target) for name, (path, _) in files.items()}
    simulated = None if calibrated is None else _in_pytorch(calibrated.eval(), loaded)
    like = {"float": "float"} | ({"calibrated": [*files][-1]} if simulated else {}) | {name: name for name in files}
    found: dict[str, list[Any]] = {name: [] for name in like}
    signal, noise = 0.0, dict.fromkeys(like, 0.0)
    for samples in track(batches.parts(), "Scoring", len(batches)):
        seen, firsts = Seen(loaded, samples, feeds(batch := batches.encode(samples))), {}
        for name in like:
            with explained(f"the {name} file failed on a batch of the data"):
                outputs = (
                    simulated(seen.inputs, batch) if simulated and name not in files else opened[name](seen.inputs)
                )
            found[name] += measure.predict(seen, *outputs)
            firsts[name] = _without_padding(outputs[0], seen.inputs)
        if not loaded.task.writes:
            signal += float(torch.linalg.vector_norm(firsts["float"]).square())
            noise = {name: noise[name] + float(torch.dist(y, firsts["float"]).square()) for name, y in firsts.items()}
    one = feeds(batches.encode(batches.samples[:1]))
    rivals = {name: functools.partial(run, one) for name, run in opened.items()}
    seconds = sessions.median_seconds(rivals, rounds=2 if loaded.task.writes else _ROUNDS)
    return {
        name: Score(
            **measure.score(found[name], found["float"], batches.samples, loaded),
            snr=10 * math.log10(signal / noise[name]) if signal and 0 < noise[name] < math.inf else None,
            size=files[file][1],
            latency_ms=1e3 * seconds[file],
        )
        for name, file in like.items()
    }
