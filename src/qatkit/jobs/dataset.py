"""The samples that one run trains on and is scored on, and their batches."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qatkit.errors import QuantizationError, explained
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.jobs.reading import columns, photos, texts
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Sample, Subset, draw, warn
from qatkit.progress import track

CALIBRATION_BATCHES = 8
_MOST_TRAINING_SAMPLES = 100_000
_HELD_OUT = 5  # Without --eval, at most one sample in this many is scored.
_FEWEST_TO_SPLIT = 10
_TEXT_FILES = "a CSV, TSV, JSON Lines or text file"


@dataclass
class Batches:
    """Samples as a model's batches, made afresh on each pass."""

    loaded: LoadedModel
    samples: list[Sample]
    size: int

    def __len__(self) -> int:
        return -(-len(self.samples) // self.size)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.labelled())

    def labelled(self) -> Iterator[tuple[Any, list[str | None]]]:
        for start in range(0, len(self.samples), self.size):
            some = self.samples[start : start + self.size]
            yield self.encode(some), [sample.label for sample in some]

    def first(self, count: int) -> "Batches":
        return Batches(self.loaded, self.samples[: count * self.size], self.size)

    def share(self, rank: int, ranks: int) -> "Batches":
        """Return one rank's samples. All get equally many, so that they take the same steps."""
        count = len(self.samples) // ranks
        return Batches(self.loaded, self.samples[rank::ranks][:count] if count else self.samples, self.size)

    def encode(self, samples: list[Sample]) -> Any:
        mode = self.loaded.image_mode
        contents = [photos.load(content, mode) if isinstance(content, Path) else content for content, _, _ in samples]
        with explained("the model's preprocessing failed"):
            return self.loaded.encode(contents)


class Dataset:
    """A random choice from the user's data, no larger than the run needs.

    Attributes:
        labels: how often each label comes in the data that is scored from.
        origin: where the scored samples come from, in words.
    """

    def __init__(self, loaded: LoadedModel, options: Options, ranks: int) -> None:
        generates = loaded.kind == "language model"
        size = options.batch_size or (4 if generates else 16)
        scored = options.eval_samples or (200 if generates else 1000)
        assert options.data is not None
        read = partial(_draw, loaded, options)
        needed = min((options.steps + CALIBRATION_BATCHES) * size * ranks, _MOST_TRAINING_SAMPLES)
        if options.eval is not None:
            training, judged = read(options.data, needed).samples, read(options.eval, scored)
            scoring, self.origin = judged.samples, f"from {options.eval}"
        else:
            judged = read(options.data, needed + scored)
            distinct = len({sample.identity for sample in judged.samples})
            available = judged.total if distinct == len(judged.samples) else distinct
            scoring, self.origin = judged.samples[: min(scored, available // _HELD_OUT, distinct - 1)], "held out"
            held = {sample.identity for sample in scoring}
            training = [sample for sample in judged.samples if sample.identity not in held][:needed]
            if available < _FEWEST_TO_SPLIT or not scoring:
                warn(f"{options.data} has too few samples to hold any out, so the scores are on the training data")
                training, scoring = judged.samples[:needed], judged.samples[:scored]
                self.origin = "that also calibrated"
        self.training, self.scoring = Batches(loaded, training, size), Batches(loaded, scoring, size)
        self.labels = judged.labels

    def example(self) -> Any:
        """Return a batch of at least two, since tracing takes a size of one for a constant."""
        return self.training.encode((self.training.samples * 2)[: min(max(self.training.size, 2), 8)])

    def digest(self) -> str:
        names = "\0".join(sample.identity for sample in self.training.samples)
        return hashlib.sha256(names.encode(errors="backslashreplace")).hexdigest()


def _draw(loaded: LoadedModel, options: Options, path: Path, count: int) -> Subset:
    wants_images = loaded.kind == "image classifier"
    if wants_images != path.is_dir():
        given, takes = ("file", "a folder of images") if wants_images else ("folder", _TEXT_FILES)
        raise QuantizationError(f"{path} is a {given}, and this {loaded.kind} takes {takes}")
    if wants_images:
        samples = photos.read(path, loaded.classes)
    else:
        wanted = columns.ColumnNames(options.text_column or (), options.label_column)
        passages = loaded.kind == "language model"
        samples = texts.read(
            TextFile(path, options.encoding), wanted, tokens=loaded.tokens, passages=passages, chat=loaded.as_text
        )
    drawn = draw(track(samples, "Reading"), count)
    kept = photos.readable(drawn.samples) if wants_images else drawn.samples
    if not kept:
        raise QuantizationError(f"{path} holds no {'readable image' if wants_images else 'text'}")
    return Subset(kept, drawn.total - len(drawn.samples) + len(kept), drawn.labels)
