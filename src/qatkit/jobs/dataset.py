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

from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.jobs.reading import chats, columns, labels, photos, sounds, tags, texts, windows
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Sample, Subset, draw, warn
from qatkit.jobs.scoring import decoding
from qatkit.jobs.scoring.measures import Seen
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.progress import track
from qatkit.targets import TARGETS
from qatkit.targets.generating import rows_of
from qatkit.tuning import generation

CALIBRATION_BATCHES = 8
_MOST_TRAINING_SAMPLES = 100_000
_HELD_OUT = 5  # Without --eval, at most one sample in this many is scored.
_FEWEST_TO_SPLIT = 10
_REPLY_TOKENS = 64
_PREDICTED = 128  # Samples on which the float model shows what the labels mean.
_CHARACTERS_PER_TOKEN = 4
_FOLDERS = {"images": "image", "sounds": "recording"}
_TEXT_FILES = "a CSV, TSV, JSON, Parquet or text file"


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
            contents = [photos.load(s.content, loaded.image_mode, white=s.white) for s in list[Any](samples)]
        elif loaded.task.reads == "sounds":
            contents = [sounds.load(path, loaded.sampling_rate) for path in contents]
        with explained("the model's preprocessing failed"):
            batch = (
                loaded.pad([s.tokens for s in samples]) if loaded.pad and samples[0].tokens else loaded.encode(contents)
            )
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
        if options.eval is None:
            judged = read(options.data, needed + scored)
            scoring, self.origin = _held_out(judged, scored), "held out"
            training = _without(judged.samples, scoring)
            if not scoring:
                warn(f"{options.data} has too few samples to hold any out, so the scores are on the training data")
                scoring, self.origin = judged.samples[:scored], "that also calibrated"
        else:
            spare = scored if loaded.task.reads == "passages" else 0
            training, judged = read(options.data, needed + spare).samples, read(options.eval, scored)
            scoring, self.origin = judged.samples[:scored], f"from {options.eval}"
            if spare and not (training := _without(given := training, scoring)):
                training, self.origin = given, "that also calibrated"
        # Padding changes what a speech model without a mask hears.
        self.training = Batches(loaded, training[:needed], size)
        self.static = TARGETS[options.target].static_shapes
        self.scoring = Batches(loaded, scoring, 1 if loaded.task.reads == "sounds" or self.static else size)
        self.labels = judged.labels
        if loaded.task.reads == "tags":
            config: Any = loaded.model.config
            tagged = partial(self._word_tags, {name: index for index, name in config.id2label.items()})
            self.scoring.samples = labels.with_tags_aligned(scoring, config.num_labels, tagged)

    def predictions(self) -> Iterator[tuple[str, Any]]:
        """Yield the labels of some training samples, each with what the float model predicts."""
        loaded, labelled = self.training.loaded, [sample for sample in self.training.samples if sample.label]
        for some in Batches(loaded, labelled[:_PREDICTED], self.training.size).parts():
            inputs = as_inputs(self.training.encode(some))
            with torch.no_grad():
                output = next(iter(tensors_in(inputs.run(loaded.model, "the model failed on a batch of the data"))))
            found = loaded.task.measure.predict(Seen(loaded, some, dict(inputs.kwargs)), output)
            yield from zip((sample.label or "" for sample in some), found, strict=True)

    def _word_tags(self, outputs: dict[str, int]) -> Iterator[tuple[str, int]]:
        for label, found in self.predictions():
            yield from (
                (tag, outputs[name]) for tag, name in zip(label.split(), found, strict=False) if name in outputs
            )

    def example(self) -> Any:
        """Return a batch of at least two, since tracing takes a size of one for a constant. A phone takes one."""
        return self.training.encode(
            (self.training.samples * 2)[: 1 if self.static else min(max(self.training.size, 2), 8)]
        )

    def digest(self) -> str:
        names = "\0".join(sample.identity for sample in self.training.samples)
        return hashlib.sha256(names.encode(errors="backslashreplace")).hexdigest()


def _unit(sample: Sample) -> str:
    """Name what is held out or trained on as a whole."""
    return sample.document or sample.identity


def _held_out(drawn: Subset, count: int) -> list[Sample]:
    units = list(dict.fromkeys(map(_unit, drawn.samples)))
    if max(drawn.total, len({sample.identity for sample in drawn.samples})) < _FEWEST_TO_SPLIT:
        return []
    held = set(units[: min(max(1, drawn.total // _HELD_OUT), len(units) - 1)])
    first = {sample.identity: sample for sample in reversed(drawn.samples)}
    return [sample for sample in drawn.samples if _unit(sample) in held and first[sample.identity] is sample][:count]


def _without(samples: list[Sample], held: list[Sample]) -> list[Sample]:
    """Leave out the copies of those that are held out, and the other parts of their documents."""
    names = {name for sample in held for name in (sample.identity, sample.document, str(sample.tokens or "")) if name}
    return [s for s in samples if names.isdisjoint((s.identity, s.document, str(s.tokens or "")))]


def _written(loaded: LoadedModel) -> Iterator[Sample]:
    if loaded.pad is None:
        raise QuantizationError(f"--data is needed for this {loaded.task.name}; only a language model writes its own")
    tokens = max(generation.TOKENS, _FEWEST_TO_SPLIT * loaded.tokens)
    for batch in generation.generate_batches(loaded.model, loaded.preprocessor, tokens=tokens, length=loaded.tokens):
        yield from (Sample((), None, str(row), tokens=row) for row in batch["input_ids"].tolist())


def _samples(loaded: LoadedModel, options: Options, path: Path) -> Iterable[Sample]:
    task = loaded.task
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
    if task.reads == "passages":
        size = loaded.tokens * (windows.PASSAGE_PER_TOKEN if loaded.pad else _CHARACTERS_PER_TOKEN)
        documents = texts.documents(file, wanted, chats.Template(loaded.template, loaded.as_text), size)
        return windows.passages(documents, size)
    found: Any = texts.read(file, wanted, tokens=loaded.tokens)
    return (s._replace(group=s.content[0]) if task.name == "reranker" and len(s.content) > 1 else s for s in found)


def _windows(loaded: LoadedModel, passages: list[Sample], path: Path) -> list[Sample]:
    """Leave out those with a token that was added to the tokenizer and not to the model."""
    found, rows = windows.cut(passages, loaded.preprocessor, loaded.tokens), rows_of(loaded.model)
    kept = [sample for sample in found if max(sample.tokens) < rows]
    if lost := sorted({max(sample.tokens) for sample in found} - {*range(rows)}):
        names = ", ".join(loaded.preprocessor.convert_ids_to_tokens(lost[:5]))
        cause = f"the model's embedding has no row for {names}"
        if not kept:
            raise QuantizationError(f"{cause}, and all of {path} needs one; use the tokenizer that it was trained with")
        warn(f"{path}: skipping {len(found) - len(kept):,} of {len(found):,} samples, since {cause}")
    return kept


def _draw(loaded: LoadedModel, options: Options, path: Path | None, count: int) -> Subset:
    """The total is that of the samples or documents that differ, as far as those drawn show it."""
    found = _written(loaded) if path is None else track(_samples(loaded, options, path), "Reading")
    drawn, task = draw(found, count), loaded.task
    kept: list[Any] = drawn.samples
    if task.reads == "passages" and path is not None:
        kept = _windows(loaded, kept, path) if loaded.pad else windows.uncut(kept)
    if task.reads in _FOLDERS:
        kept = photos.readable(kept) if task.reads == "images" else sounds.readable(kept, loaded.sampling_rate)
    if not kept:
        raise QuantizationError(
            f"{path} holds no {f'readable {_FOLDERS[task.reads]}' if task.reads in _FOLDERS else 'text'}"
        )
    if task.name == "question answerer" and len(kept[0].content) < 2:
        raise QuantizationError(f"{path} needs the columns question and context; name others by --text-column, twice")
    units = len(set(map(_unit, kept)))
    has_copies = units < min(len(kept), len(drawn.samples))
    return Subset(kept, units + (0 if has_copies else drawn.total - len(drawn.samples)), drawn.labels)
