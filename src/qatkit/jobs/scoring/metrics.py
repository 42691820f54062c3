"""The table of all that a run may measure of a model: how each score is shown, and how it counts for ``--max-loss``."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from qatkit.jobs.tasks.measures import Scores


class Metric(NamedTuple):
    """One kind of score.

    Attributes:
        title: that of its column in a table of quality, if it has one.
        unit: what follows a number of its points in a sentence. The first score with a unit that the model and its data
            have counts for ``--max-loss``, so labels do where there are any.
        lost: from a model's score and the float model's to the points.
        by_steps: whether a sample is right or wrong as a whole, so that equal scores may be a sample's luck.
    """

    title: str = ""
    format: str = ""
    unit: str = ""
    lost: Callable[[float, float], float] = lambda ours, floats: 100 * (floats - ours)
    by_steps: bool = False


METRICS = {
    "divergence": Metric("KL divergence", "{:.4f}"),  # The mean, of the next token from the float model's.
    "accuracy": Metric("Accuracy", "{:.2%}", "points of accuracy", by_steps=True),
    "perplexity": Metric(
        "Perplexity", "{:.2f}", "per cent of perplexity", lambda ours, floats: 100 * (ours / floats - 1)
    ),
    "f1": Metric("F1", "{:.2%}", "points of F1"),
    "ndcg": Metric("nDCG@10", "{:.4f}", "hundredths of nDCG@10"),
    "bleu": Metric("BLEU", "{:.1f}", "points of BLEU", lambda ours, floats: floats - ours),
    "rouge_l": Metric("ROUGE-L", "{:.1%}"),
    "wer": Metric("Word errors", "{:.2%}", "points of word error rate", lambda ours, floats: 100 * (ours - floats)),
    # The share of predictions, of next tokens or of words that are the float model's.
    "agreement": Metric("Agreement", "{:.1%}", "points of agreement with float", by_steps=True),
    "minority_agreement": Metric(),  # Likewise, where the float model predicts another class than its most common one.
    "boxes": Metric(),  # How many a detector is confident of.
    "kept_boxes": Metric("Boxes kept", "{:.1%}", "per cent of float's confident boxes"),  # The share that it reports.
    "new_boxes": Metric("New boxes", "{:,.0f}"),  # Its own confident ones that the float model does not report.
    "cosine": Metric("Cosine", "{:.4f}", "hundredths of cosine to float"),  # The mean, of embeddings.
    "correlation": Metric("Correlation", "{:.4f}", "hundredths of rank correlation with float"),  # Spearman's.
    "snr": Metric("SNR", "{:.1f} dB"),  # The signal-to-noise ratio in dB, against the float model's outputs.
    "size": Metric(),  # In bytes, or 0 for a model that was not written.
    "latency_ms": Metric(),  # The median for one sample.
    "tokens_per_second": Metric(),  # How many its runtime generates on this machine.
}
"""By their keys in ``Scores``. What does not apply to the model, the data or the target is missing there, or None."""


def as_data(scores: Scores) -> Scores:
    """Return them as ``--json`` prints them: with every key, and without infinity or NaN."""
    values = dict.fromkeys(METRICS) | {"size": 0} | scores
    return {key: value if value is not None and math.isfinite(value) else None for key, value in values.items()}


def columns(rows: Iterable[Scores], *, of_tokens: bool) -> dict[str, str]:
    """Return the title of each score of quality that any of the rows has. ``of_tokens`` is for a language model."""
    known = {name for row in rows for name, value in row.items() if value is not None}
    titles = {name: metric.title for name, metric in METRICS.items() if metric.title and name in known}
    return titles | {"agreement": "Same top token"} if of_tokens and "agreement" in titles else titles


def shown(scores: Scores, name: str) -> str:
    """Return one score as a table's cell."""
    return "" if scores.get(name) is None else METRICS[name].format.format(scores[name])
