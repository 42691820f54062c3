"""The samples that one run learns from and is scored on: a random choice, no larger than the run needs."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qatkit.jobs.dataset import built_in, float_outputs
from qatkit.jobs.dataset.batches import Batches
from qatkit.jobs.dataset.sources import FEWEST_TO_SPLIT, as_samples, draw_from, draw_generated, tuning_tokens
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.ranks import Process
from qatkit.jobs.reading.media import arrays
from qatkit.jobs.reading.samples import Sample, Subset
from qatkit.jobs.settings import Settings
from qatkit.jobs.tasks import measures
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.store import Store, Tensors
from qatkit.targets import TARGETS
from qatkit.tuning import generation
from qatkit.tuning.batches import count_to_reach
from qatkit.tuning.training.effort import EFFORTS

__all__ = [
    "CALIBRATION_BATCHES",
    "Batches",
    "Dataset",
    "built_in_dataset",
    "generate_dataset",
    "generated_tokens",
    "read_dataset",
    "tuning_tokens",
]

CALIBRATION_BATCHES = 8
_MOST_TRAINING_SAMPLES = 100_000
_SHORT_SAMPLES = 8  # Where a language model's samples are short, up to so many times more are drawn.
_ENCODER_BATCHES = 36
_STEP_TOKENS, _SCORED_TOKENS = 512, 2048  # Of generated text.
_HELD_OUT = 5  # Without --eval, at most one sample in this many is scored.
_LARGEST_EXAMPLE = 8
_NOT_HELD_OUT = "that also calibrated"


@dataclass
class Dataset:
    """The data of one rank.

    Attributes:
        training: this rank's share of the ``drawn`` samples.
        origin: where the scored samples come from, in words.
        digest: tells the drawn samples from those of another run.
        example: a batch to record and export the model on.
        searched: for --max-loss, the samples that judge the candidates. They are neither tuned on nor scored.
    """

    training: Batches
    scoring: Batches
    origin: str
    drawn: int = 0
    digest: str | None = None
    example: Any = None
    searched: Sequence[Sample] = ()


def read_dataset(loaded: LoadedModel, settings: Settings, process: Process) -> Dataset:
    """All ranks draw the same samples, and each keeps its share."""
    task, target = loaded.task, TARGETS[settings.target]
    size, batches = settings.batch_size, (settings.steps or 0) + CALIBRATION_BATCHES
    needed = fewest = min(batches * process.ranks * size, _MOST_TRAINING_SAMPLES)
    tokens = tuning_tokens(loaded, settings) if target.is_for_language_models else 0
    if tokens and task.reads == "passages":
        needed = max(needed, _SHORT_SAMPLES * math.ceil(tokens / loaded.tokens))
    elif tokens:
        share = settings.effort_row.tokens / EFFORTS[settings.effort].tokens  # It is 1 without --minutes.
        needed = fewest = max(needed, round(_ENCODER_BATCHES * settings.effort_row.step_factor * share) * size)
    to_search = 0 if settings.max_loss is None else settings.eval_samples
    samples, scored, origin, labels = _split(loaded, settings, needed + to_search)
    if to_search and origin == _NOT_HELD_OUT:
        raise QuantizationError(
            "--max-loss needs samples to score that it has not tuned on; give more --data, or --eval"
        )
    # The search gets what tuning does not need, and at least a fifth.
    searched = _held_out(Subset(samples, max(len(samples), _HELD_OUT * (len(samples) - needed)), labels), to_search)
    samples = _without(samples, searched)
    lengths = (len(sample.tokens) or loaded.tokens for sample in samples[:needed])
    needed = min(needed, max(fewest, count_to_reach(tokens, lengths)))
    training = Batches(loaded, samples[:needed], size)
    # A phone's file takes one sample at a time, as do those of some detectors, whose code fixes the size of a batch.
    takes_one = target.static_shapes or task.name == "detector"
    # Padding changes what a speech model without a mask hears.
    scoring = Batches(loaded, scored + searched, 1 if task.reads == "sounds" or takes_one else size)
    if task.generates:
        training = float_outputs.with_replies(training, process.device)
    # Two samples show more than one, such as padding. But the user's own class may take no other size than was asked.
    rows = 1 if takes_one or (size == 1 and loaded.is_task_guessed) else min(max(size, 2), _LARGEST_EXAMPLE)
    example = training.encode(shown := (training.samples * 2)[:rows])
    # Models for those runtimes may be too large to run here without need.
    if not target.is_for_language_models or task.measure in (measures.CLASSES, measures.ENTITIES):
        float_outputs.match_labels(training, scoring, labels, example, len(shown))
    scoring.samples, searched = scoring.samples[: len(scored)], scoring.samples[len(scored) :]
    names = "\0".join(sample.identity for sample in training.samples)
    digest = hashlib.sha256(names.encode(errors="backslashreplace")).hexdigest()
    own = training.share(process.rank, process.ranks)
    return Dataset(own, scoring, origin, len(training.samples), digest, example, searched)


def generated_tokens(loaded: LoadedModel, settings: Settings, ranks: int) -> tuple[int, int, int]:
    """Return how many tokens each rank writes to tune on, and how many rows and tokens to score."""
    length, step = settings.row_length, settings.row_length and 2 * settings.row_length
    tokens = max(tuning_tokens(loaded, settings) // ranks, (settings.steps or 0) * (step or _STEP_TOKENS) * 9 // 8)
    if settings.eval is not None:
        return tokens, 0, 0
    length = generation.batch_shapes(loaded.model, tokens, length)[-1][1]
    asked = settings.eval_samples if "eval_samples" in settings.given else None
    rows = math.ceil((asked or max(1, min(_SCORED_TOKENS, tokens * ranks // 8) // length)) / ranks)
    return tokens, rows, rows * length


def generate_dataset(
    loaded: LoadedModel, settings: Settings, process: Process, store: Store, length: int | None
) -> Dataset:
    """Have each rank write its own share of a language model's text. The last rows are held out, or ``eval`` scored."""
    tokens, held, more = generated_tokens(loaded, settings, process.ranks)

    def written() -> Tensors:
        given = loaded.model, loaded.preprocessor, tokens + more, process.rank, process.device, length
        return {str(index): batch["input_ids"] for index, batch in enumerate(generation.generated(*given))}

    batches = store.once("text", written)
    rows, size = as_samples(batches[str(index)] for index in range(len(batches))), len(batches["0"])
    training = Batches(loaded, rows[: len(rows) - held], size)
    if settings.eval is None:
        scored = [row for own in from_all_ranks(rows[-held:]) for row in own][: settings.eval_samples]
        return Dataset(training, Batches(loaded, scored, size), "that the model wrote, held out")
    return _scored_on(settings.eval, training, settings)


def built_in_dataset(loaded: LoadedModel, settings: Settings) -> Dataset:
    """Return texts that are enough to set static ranges and to score an encoder, but not to tune it."""
    texts = Batches(loaded, built_in.samples(loaded.task), settings.batch_size)
    if settings.eval is None:
        return Dataset(texts, Batches(loaded, texts.samples[: settings.eval_samples], texts.size), "of built-in text")
    return _scored_on(settings.eval, texts, settings)


def _scored_on(path: Path, training: Batches, settings: Settings) -> Dataset:
    scored = draw_from(path, settings.eval_samples, training.loaded, settings).samples[: settings.eval_samples]
    return Dataset(training, Batches(training.loaded, scored, settings.batch_size), f"from {path}")


def _split(
    loaded: LoadedModel, settings: Settings, needed: int
) -> tuple[list[Sample], list[Sample], str, Counter[str]]:
    """Return the samples to learn from, those to score, where those come from, and how often each label comes there."""
    count = settings.eval_samples
    scored = settings.eval or (settings.data if arrays.has_test_split(settings.data, loaded.keys) else None)
    # Scored samples may be among those of --data if they are held out of it, or are a language model's text.
    may_overlap = scored is None or loaded.task.reads == "passages"
    given = needed + count * may_overlap, loaded, settings
    data = draw_generated(*given) if settings.data is None else draw_from(settings.data, *given)
    if scored is not None:
        source = draw_from(scored, count, loaded, settings, test=True)
        split = "the test split of " * arrays.has_test_split(scored, loaded.keys)
        scoring, origin = source.samples[:count], f"from {split}{scored}"
    elif scoring := _held_out(data, count):
        source, origin = data, "held out"
    else:
        warn(f"{settings.data} has too few samples to hold any out, so the scores are on the training data")
        return data.samples, data.samples[:count], _NOT_HELD_OUT, data.labels
    training = _without(data.samples, scoring) if may_overlap else data.samples
    return training or data.samples, scoring, origin if training else _NOT_HELD_OUT, source.labels


def _held_out(drawn: Subset, count: int) -> list[Sample]:
    """Return up to ``count`` distinct samples, from a fifth of the documents at most."""
    if max(drawn.total, len({sample.identity for sample in drawn.samples})) < FEWEST_TO_SPLIT:
        return []
    wholes = list(dict.fromkeys(sample.whole for sample in drawn.samples))
    held = set(wholes[: min(max(1, drawn.total // _HELD_OUT), len(wholes) - 1)])
    first = {sample.identity: sample for sample in reversed(drawn.samples)}
    return [sample for sample in drawn.samples if sample.whole in held and first[sample.identity] is sample][:count]


def _without(samples: list[Sample], held: list[Sample]) -> list[Sample]:
    """Leave out the copies of those that are held out, and the other parts of their documents."""
    names = {name for sample in held for name in (sample.identity, sample.document, str(sample.tokens or "")) if name}
    return [s for s in samples if names.isdisjoint((s.identity, s.document, str(s.tokens or "")))]
