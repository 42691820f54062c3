"""How many points of ``--max-loss`` a model has lost, and how sure that is."""

import math
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.jobs.dataset import Batches
from qatkit.jobs.scoring.blockwise import EncoderScorer
from qatkit.jobs.scoring.metrics import METRICS
from qatkit.jobs.scoring.outputs import FileScorer, OutputScorer, Predictor
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.tasks import measures
from qatkit.jobs.tasks.measures import ScoredBatch, Scores
from qatkit.support.errors import QuantizationError
from qatkit.tuning.allocation.ladder import Loss
from qatkit.tuning.distillation import is_classifier

NO_SCORE = (
    "--max-loss needs a score, and the float model gives no classes, embeddings or confident boxes on this data; give "
    "your own score to qatkit.choose_bits as evaluate, or use --size"
)
_PARTS = 40  # The jackknife leaves out each of so many parts of the samples in turn.
_STRENGTHS = [sign * tenths / 10 for sign in (1, -1) for tenths in range(5, 16)]


class CandidateScorer(FileScorer):
    """Scores an ordinary model against the float one, both in PyTorch.

    Attributes:
        outputs: for a classifier, by stage, those of each batch.
    """

    def compare(self, floats: "CandidateScorer", batches: Batches) -> None:
        self.outputs: dict[str, list[list[Tensor]]] = {"float": [], self.last_stage: []}
        predictors = {"float": floats.predictor(self.outputs["float"])}
        self.measured = self._measure(
            predictors | {self.last_stage: self.predictor(self.outputs[self.last_stage])}, batches
        )

    def predictor(self, kept: list[list[Tensor]]) -> Predictor:
        def predict(batch: ScoredBatch) -> list[Tensor]:
            outputs = self._in_pytorch(batch)
            if _has_one_class(outputs[0], self.loaded):
                kept.append(outputs)
            return outputs

        return predict


def measured_loss(scorer: Scorer, batches: Batches) -> tuple[str, Loss]:
    """Return the score that counts, and what the last stage has lost of it on the batches that a scorer has scored."""
    quality = scorer.quality(batches)
    floats, ours = quality["float"], quality[scorer.last_stage]
    if (name := next((name for name in METRICS if METRICS[name].unit and floats.get(name) is not None), None)) is None:
        raise QuantizationError(NO_SCORE)
    points = _lost(name, ours, floats)
    if isinstance(scorer, OutputScorer):
        floor = 100 / len(batches.samples) * METRICS[name].by_steps
        return name, Loss(points, max(_jackknife(name, scorer, batches), floor))
    # The difference of two models' log-likelihoods of a token has about twice their divergence as its variance.
    tokens = sum(len(sample.tokens) for sample in batches.samples)
    return name, Loss(points, (100 + points) * math.sqrt(2 * max(ours["divergence"], 0) / tokens))


def expected_loss(scorer: Scorer, batches: Batches, *, by_labels: bool) -> Loss:
    """Return what the last stage should lose on other samples.

    On a few hundred samples, accuracy and perplexity move by more than a point on luck. So where the outputs are
    probabilities, those steer, unless the score itself is clearly worse. ``by_labels``: whether accuracy will count.
    """
    measured, stage = measured_loss(scorer, batches)[1], scorer.last_stage
    if not isinstance(scorer, OutputScorer):
        smooth = 100 * math.expm1(min(scorer.quality(batches)[stage]["divergence"], 100))
        return measured._replace(points=max(smooth, measured.points - 2 * measured.error))
    assert isinstance(scorer, CandidateScorer | EncoderScorer)
    if not scorer.outputs[stage] or not _has_one_class(scorer.outputs[stage][0][0], scorer.loaded):
        return measured
    ours, floats = (torch.cat([y.flatten(1) for y, *_ in scorer.outputs[name]]).double() for name in (stage, "float"))
    labels = torch.tensor([scorer.loaded.outputs.get(sample.label or "", -1) for sample in batches.samples])
    smooth = _expected_mistakes(ours, floats, _chances_of_classes(floats, labels, by_labels))
    if by_labels and (labels < 0).all():  # What was measured here is then the agreement.
        return measured._replace(points=smooth)
    return measured._replace(points=max(smooth, measured.points - 2 * measured.error))


def _lost(name: str, ours: Scores, floats: Scores) -> float:
    found, expected = ours[name], floats[name]
    return math.nan if found is None or expected is None else METRICS[name].lost(found, expected)


def _jackknife(name: str, scorer: OutputScorer, batches: Batches) -> float:
    """Return the standard error of the loss. Each part is left out for both models, so the two scores stay paired."""
    samples, score = batches.samples, batches.loaded.task.measure.score
    columns = scorer.predictions[scorer.last_stage], scorer.predictions["float"], samples
    parts, losses = min(_PARTS, len(samples)), list[float]()
    for part in range(parts if parts > 1 else 0):  # Neighbours stay together, as the documents of one query are.
        start, end = (len(samples) * edge // parts for edge in (part, part + 1))
        ours, floats, rest = ([*column[:start], *column[end:]] for column in columns)
        losses.append(_lost(name, *(score(each, floats, rest, batches.loaded) for each in (ours, floats))))
    losses = list(filter(math.isfinite, losses))
    return math.sqrt((len(losses) - 1) * statistics.pvariance(losses)) if len(losses) > 1 else math.nan


def _has_one_class(output: Tensor, loaded: Any) -> bool:
    """Whether an output has one row of logits for each sample, and not one for each pixel."""
    is_a_row = output.dim() > 1 and 1 < output.shape[1] == output[0].numel()
    return loaded.task.measure is measures.CLASSES and is_a_row


def _chances_of_classes(logits: Tensor, labels: Tensor, by_labels: bool) -> Tensor:
    """Return how likely each class is to count as right, given the float model's logits. A missing label is -1."""
    if (known := labels >= 0).any():  # A model may be too sure or too shy, so its temperature is fitted to the labels.
        factors = torch.logspace(-2, 3, 51, dtype=logits.dtype) / logits[logits.isfinite()].std()
        best = min(factors, key=lambda factor: float(F.cross_entropy(factor * logits[known], labels[known])))
        return (best * logits).softmax(1)
    if by_labels and is_classifier(chances := logits.softmax(1)):
        return chances
    return F.one_hot(logits.argmax(1), logits.shape[1]).to(logits)


def _expected_mistakes(ours: Tensor, floats: Tensor, chances: Tensor) -> float:
    """Return the points that changed predictions cost. One that leaves a near tie costs little, as it may be right.

    Few samples change, and some only just don't. So each one's error is also tried weaker, stronger and reversed.
    """
    costs = chances.amax(1, keepdim=True) - chances
    errors = (ours - floats).where(floats.isfinite(), 0)
    changed = torch.stack([(floats + strength * errors).argmax(1) for strength in _STRENGTHS], 1)
    return 100 * float(costs.gather(1, changed).mean())
