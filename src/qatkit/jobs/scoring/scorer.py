"""A model's scores, and the points of a run at which they are gathered."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qatkit.deploy.result import ExportResult
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.settings import Settings
from qatkit.models.weights import WeightSource
from qatkit.support.store import Store

UNTYPED = "untyped"
"""The stage of a float model that runs without its token types, since its runtime has none."""

MEASURES = {
    "divergence": ("KL divergence", "{:.4f}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "perplexity": ("Perplexity", "{:.2f}"),
    "f1": ("F1", "{:.2%}"),
    "ndcg": ("nDCG@10", "{:.4f}"),
    "bleu": ("BLEU", "{:.1f}"),
    "rouge_l": ("ROUGE-L", "{:.1%}"),
    "wer": ("Word errors", "{:.2%}"),
    "agreement": ("Agreement", "{:.1%}"),
    "kept_boxes": ("Boxes kept", "{:.1%}"),
    "new_boxes": ("New boxes", "{:,.0f}"),
    "cosine": ("Cosine", "{:.4f}"),
    "correlation": ("Correlation", "{:.4f}"),
    "snr": ("SNR", "{:.1f} dB"),
}
"""The title and the format of each field of ``Score`` that tells of quality."""


@dataclass(frozen=True, kw_only=True)
class Score:
    """One model's row in the table. What does not apply to the model, the data or the target is None.

    Attributes:
        divergence: the mean KL divergence of the next token from the float model's.
        agreement: the share of predictions, of next tokens or of words that are the float model's.
        minority_agreement: likewise, where the float model predicts another class than its most common one.
        boxes: how many a detector is confident of. ``new_boxes`` counts those that the float model does not report.
        kept_boxes: the share of the float model's confident boxes that it reports.
        cosine: the mean similarity of its embeddings to the float model's.
        correlation: Spearman's, with the float model's scores.
        snr: the signal-to-noise ratio in dB, against the float model's outputs.
        size: in bytes, or 0 for a model that was not written.
        latency_ms: the median for one sample.
        tokens_per_second: how many its runtime generates on this machine.
    """

    divergence: float | None = None
    accuracy: float | None = None
    perplexity: float | None = None
    f1: float | None = None
    ndcg: float | None = None
    bleu: float | None = None
    rouge_l: float | None = None
    wer: float | None = None
    agreement: float | None = None
    minority_agreement: float | None = None
    boxes: float | None = None
    kept_boxes: float | None = None
    new_boxes: float | None = None
    cosine: float | None = None
    correlation: float | None = None
    snr: float | None = None
    size: int = 0
    latency_ms: float | None = None
    tokens_per_second: float | None = None

    def as_data(self) -> dict[str, float | None]:
        return {key: value if value is not None and math.isfinite(value) else None for key, value in vars(self).items()}


class Scorer(abc.ABC):
    """The model changes in place, so a scorer is called at each stage, and keeps what it needs to compare them.

    Attributes:
        is_for_all_ranks: whether they all call ``before_tuning``, and divide its work. Otherwise the first one does.
        store: keeps what a run that is taken up again need not repeat.
        can_time: whether there is memory to time the file in its runtime.
    """

    is_for_all_ranks = False

    def __init__(self, loaded: LoadedModel, settings: Settings, device: torch.device) -> None:
        self.loaded, self.settings, self.device = loaded, settings, device
        self.store, self.can_time = Store(), True

    @property
    @abc.abstractmethod
    def last_stage(self) -> str:
        """What the model that is written is called among the scores."""

    def before_preparing(self, example: Any, path_for: Callable[[str], Path]) -> None:  # noqa: B027
        """See the float model. ``path_for`` gives a place for a stage's file, which is deleted after the run."""

    @abc.abstractmethod
    def before_tuning(self, batches: Batches) -> None:
        """See the calibrated model."""

    def after_tuning(self, weights: WeightSource) -> None:  # noqa: B027
        """On all ranks, see a language model's tuned weights, before the first rank's model gets them."""

    @abc.abstractmethod
    def scores(self, export: ExportResult, batches: Batches) -> dict[str, Score]:
        """Return the scores by stage, from "float" to the model that was written."""

    def figures(self, batches: Batches) -> dict[str, Score]:
        """Return them for a model card. For a runtime of language models, they are known before the export."""
        return {}

    @abc.abstractmethod
    def conditions(self, dataset: Dataset) -> str:
        """Say on what data, and in what runtime, the scores were measured."""

    def untimed_conditions(self, dataset: Dataset) -> str:
        """Say so without a word of times, which a model card leaves out."""
        return self.conditions(dataset)
