"""The samples that one run trains on and is scored on, and their batches."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from qatkit.errors import QuantizationError, explained
from qatkit.jobs import decoding
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.jobs.reading import columns, photos, sounds, tags, texts
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Sample, Subset, draw, warn
from qatkit.progress import track
from qatkit.recording.inputs import as_inputs
from qatkit.targets import TARGETS
from qatkit.tuning import generation

CALIBRATION_BATCHES = 8
_MOST_TRAINING_SAMPLES = 100_000
_HELD_OUT = 5  # Without --eval, at most one sample in this many is scored.
_FEWEST_TO_SPLIT = 10
_REPLY_TOKENS = 64
_FOLDERS = {"images": "image", "sounds": "recording"}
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
        return map(self.encode, self.parts())

    def parts(self) -> Iterator[list[Sample]]:
        return (self.samples[start : start + self.size] for start in range(0, len(self.samples), self.size))

    def first(self, count: int) -> "Batches":
        return Batches(self.loaded, self.samples[: count * self.size], self.size)

    def share(self, rank: int, ranks: int) -> "Batches":
        """Return one rank's samples. All get equally many, so that they take the same steps."""
        count = len(self.samples) // ranks
        return Batches(self.loaded, self.samples[rank::ranks][:count] if count else self.samples, self.size)

    def encode(self, samples: list[Sample]) -> Any:
        loaded, contents = self.loaded, list[Any](sample.content for sample in samples)
        if loaded.task.reads == "images":
            contents = [photos.load(path, loaded.image_mode) for path in contents]
        elif loaded.task.reads == "sounds":
            contents = [sounds.load(path, loaded.sampling_rate) for path in contents]
        with explained("the model's preprocessing failed"):
            batch = loaded.encode(contents)
        if not samples[0].reply:
            return batch
        ids = pad_sequence([torch.tensor(sample.reply) for sample in samples], batch_first=True, padding_value=-1)
        return batch | {"decoder_input_ids": ids.clamp_min(0), "decoder_attention_mask": (ids >= 0).long()}

    def with_replies(self, device: torch.device) -> "Batches":
        """Return the samples with what the float model writes for each, which its decoder then learns on."""
        model, replied = self.loaded.model.to(device), list[Sample]()
        graphs = decoding.in_pytorch(model)
        for some in track(self.parts(), "Writing replies", len(self)):
            batch = as_inputs(self.encode(some)).map(lambda tensor: tensor.to(device)).kwargs
            with device, explained("the model could not generate"):
                rows = decoding.greedy(graphs, model, batch, _REPLY_TOKENS).tolist()
            ends = [max(2, 1 + sum(1 for _ in itertools.dropwhile(row[-1].__eq__, reversed(row)))) for row in rows]
            replied += [
                sample._replace(reply=tuple(row[:end])) for sample, row, end in zip(some, rows, ends, strict=True)
            ]
        model.cpu()
        return Batches(self.loaded, replied, self.size)


class Dataset:
    """A random choice from the user's data, no larger than the run needs.

    Attributes:
        labels: how often each label comes in the data that is scored from.
        origin: where the scored samples come from, in words.
        static: whether the file takes one sample at a time.
    """

    def __init__(self, loaded: LoadedModel, options: Options, ranks: int) -> None:
        size, scored = options.batch_size or loaded.task.batch, options.eval_samples or loaded.task.scored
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
        # Padding changes what a speech model without a mask hears.
        self.training = Batches(loaded, training, size)
        self.static = TARGETS[options.target].static_shapes
        self.scoring = Batches(loaded, scoring, 1 if loaded.task.reads == "sounds" or self.static else size)
        self.labels = judged.labels

    def example(self) -> Any:
        """Return a batch of at least two, since tracing takes a size of one for a constant. A phone takes one."""
        return self.training.encode(
            (self.training.samples * 2)[: 1 if self.static else min(max(self.training.size, 2), 8)]
        )

    def digest(self) -> str:
        names = "\0".join(sample.identity for sample in self.training.samples)
        return hashlib.sha256(names.encode(errors="backslashreplace")).hexdigest()


def _samples(loaded: LoadedModel, options: Options, path: Path | None) -> Iterable[Sample]:
    task = loaded.task
    if path is None:
        if task.reads != "passages" or loaded.preprocessor is None:
            raise QuantizationError(f"--data is needed for this {task.name}; only a language model writes its own")
        batches = generation.generate_batches(loaded.model, loaded.preprocessor, tokens=generation.TOKENS)
        rows = torch.cat([batch["input_ids"] for batch in batches])
        return (Sample((text,), None, text) for text in loaded.preprocessor.batch_decode(rows))
    if (task.reads in _FOLDERS) != path.is_dir():
        given, takes = ("folder", _TEXT_FILES) if path.is_dir() else ("file", f"a folder of {_FOLDERS[task.reads]}s")
        raise QuantizationError(f"{path} is a {given}, and this {task.name} takes {takes}")
    wanted = columns.ColumnNames(options.text_column or (), options.label_column, task.usual, task.labels)
    if task.reads in _FOLDERS:
        return (
            photos.read(path, loaded.classes) if task.reads == "images" else sounds.read(path, wanted, options.encoding)
        )
    file = TextFile(path, options.encoding)
    if task.reads == "tags":
        return tags.read(file, wanted, tokens=loaded.tokens)
    found: Any = texts.read(file, wanted, tokens=loaded.tokens, passages=task.reads == "passages", chat=loaded.as_text)
    return (s._replace(group=s.content[0]) if task.name == "reranker" and len(s.content) > 1 else s for s in found)


def _draw(loaded: LoadedModel, options: Options, path: Path | None, count: int) -> Subset:
    drawn, task = draw(track(_samples(loaded, options, path), "Reading"), count), loaded.task
    kept: list[Any] = drawn.samples
    if task.reads in _FOLDERS:
        kept = photos.readable(kept) if task.reads == "images" else sounds.readable(kept, loaded.sampling_rate)
    if not kept:
        raise QuantizationError(
            f"{path} holds no {f'readable {_FOLDERS[task.reads]}' if task.reads in _FOLDERS else 'text'}"
        )
    if task.name == "question answerer" and len(kept[0].content) < 2:
        raise QuantizationError(f"{path} needs the columns question and context; name others by --text-column, twice")
    if task.reads == "tags" and any((sample.label or "")[:1].isdigit() for sample in kept):
        warn(f"the tags in {path} are numbers, taken as the model's own; if its order differs, give their names")
    return Subset(kept, drawn.total - len(drawn.samples) + len(kept), drawn.labels)
