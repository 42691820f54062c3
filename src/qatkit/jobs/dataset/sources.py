"""Drawing samples from the user's data, or from a language model itself. Each kind of data is a row of ``_READERS``."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.jobs.reading import chats, tags, texts, windows
from qatkit.jobs.reading.columns import ColumnNames
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.media import arrays, photos, sounds
from qatkit.jobs.reading.samples import Sample, Subset, random_subset
from qatkit.jobs.settings import Settings
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.progress import track
from qatkit.targets.generating import rows_of
from qatkit.tuning import generation
from qatkit.tuning.training.effort import hidden_size

FEWEST_TO_SPLIT = 10
_CHARACTERS_PER_TOKEN = 4
_WHOLE_SHARE = 0.95  # Of the recordings, so many fit in the default length.


class _Reader(NamedTuple):
    """How one kind of data is read.

    Attributes:
        read: yields every sample, cheaply. It takes the model, the path, the columns to look for and the encoding.
        usable: does the costly work, such as decoding or tokenizing, on those that were drawn, and drops what fails.
        media: what each file is called, if the data is a folder.
    """

    read: Callable[[LoadedModel, Path, ColumnNames, str | None], Iterable[Sample]]
    usable: Callable[[LoadedModel, list[Sample], Path], list[Sample]] = lambda loaded, drawn, path: drawn
    media: str | None = None


def draw_from(path: Path, count: int, loaded: LoadedModel, options: Options, *, test: bool = False) -> Subset:
    """Return about ``count`` samples.

    ``test`` asks for the split to score, of an archive of arrays that has several.
    """
    task = loaded.task
    if task.reads == "arrays" or arrays.holds(path):
        drawn, kept = _arrays(path, count, loaded, test)
    else:
        reader = _READERS[task.reads]
        if bool(reader.media) != path.is_dir():
            takes = f"a folder of {reader.media}s" if reader.media else "a CSV, TSV, JSON, Parquet or text file"
            given = "folder" if path.is_dir() else "file"
            raise QuantizationError(f"{path} is a {given}, and this {task.name} takes {takes}")
        wanted = ColumnNames(options.text_column or (), options.label_column, task.text_columns, task.label_columns)
        drawn = random_subset(track(reader.read(loaded, path, wanted, options.encoding), "Reading"), count)
        if not (kept := reader.usable(loaded, drawn.samples, path)):
            raise QuantizationError(f"{path} holds no {f'readable {reader.media}' if reader.media else 'text'}")
    return _counted(drawn, kept)


def draw_generated(count: int, loaded: LoadedModel, settings: Settings) -> Subset:
    """Return about ``count`` rows of a language model's own text."""
    if loaded.pad is None:
        raise QuantizationError(f"--data is needed for this {loaded.task.name}; only a language model writes its own")
    tokens = max(tuning_tokens(loaded, settings), FEWEST_TO_SPLIT * loaded.tokens)
    batches = generation.generated(loaded.model, loaded.preprocessor, tokens, 0, torch.device("cpu"), loaded.tokens)
    drawn = random_subset(as_samples(batch["input_ids"] for batch in batches), count)
    return _counted(drawn, drawn.samples)


def _counted(drawn: Subset, kept: list[Sample]) -> Subset:
    """Return the samples that are kept. The total counts distinct documents, as far as those drawn show copies."""
    distinct = len({sample.whole for sample in kept})
    has_copies = distinct < min(len(kept), len(drawn.samples))
    return Subset(kept, distinct + (0 if has_copies else drawn.total - len(drawn.samples)), drawn.labels)


def tuning_tokens(loaded: LoadedModel, settings: Settings) -> int:
    """Return how many tokens all ranks together tune a language model on."""
    return settings.effort_row.tokens_for(hidden_size(loaded.model))


def as_samples(batches: Iterable[Tensor]) -> list[Sample]:
    """Return the rows of some batches of tokens."""
    return [Sample((), None, str(row), tokens=row) for ids in batches for row in ids.tolist()]


def _arrays(path: Path, count: int, loaded: LoadedModel, test: bool) -> tuple[Subset, list[Sample]]:
    """Return those that were drawn, and the usable ones among them."""
    reads = loaded.task.reads
    if not arrays.holds(path):
        raise QuantizationError(f"{path} must be arrays too, as --data is: .npy, .npz, or a folder of .npy files")
    if reads not in ("arrays", "images"):
        raise QuantizationError(f"{path} is arrays, and in this run the {loaded.task.name} takes {reads}")
    drawn = random_subset(track(arrays.read(path, loaded.keys, loaded.classes, test=test), "Reading"), count)
    kept: list[Any] = arrays.readable(drawn.samples, loaded.keys, path)
    if reads == "images" and not all(sample.content.is_image for sample in kept):
        raise QuantizationError(f"{path} must hold images of uint8, since --data has images")
    if reads == "arrays":  # This refuses another shape now, and not in the middle of the run.
        loaded.encode([*{str(sample.content.shapes()): sample.content for sample in kept}.values()])
    return drawn, kept


def _warn_of_cuts(loaded: LoadedModel, drawn: list[Sample], path: Path) -> list[Sample]:
    """Warn of the texts that do not fit in a file of one shape."""
    if loaded.is_padded and loaded.preprocessor is not None:
        rows: list[Any] = [sample.content for sample in drawn]
        texts = (row if loaded.task.pairs else ["\n".join(row)] for row in rows)
        if cut := sum(len(loaded.preprocessor(*text, verbose=False).input_ids) > loaded.tokens for text in texts):
            warn(
                f"{path}: {cut:,} of {len(drawn):,} samples are cut to {loaded.tokens} tokens, for the float model "
                "too, and are scored on that part; --max-length sets the length"
            )
    return drawn


def _recordings(loaded: LoadedModel, path: Path, wanted: ColumnNames, encoding: str | None) -> Iterator[Sample]:
    return sounds.read(path, wanted, encoding, loaded.classes if loaded.task.name == "audio classifier" else None)


def _usable_recordings(loaded: LoadedModel, drawn: list[Sample], path: Path) -> list[Sample]:
    """Choose the length to pad to, if that is open. Warn of longer recordings, and drop their transcripts."""
    kept = sounds.readable(drawn, loaded.sampling_rate)
    durations = [sounds.seconds_of(sample) for sample in kept]
    if kept and loaded.is_padded and loaded.is_length_open:  # One long recording must not slow the file for all.
        usual = math.ceil(sorted(durations)[int(_WHOLE_SHARE * len(kept))])
        loaded.wave_length, loaded.is_length_open = min(loaded.wave_length, usual * loaded.sampling_rate), False
    is_speech = loaded.task.name != "audio classifier"
    if cut := {sample.identity for sample, seconds in zip(kept, durations, strict=True) if seconds > loaded.seconds}:
        fate = "lose their transcripts" if is_speech else "are scored on that part"
        warn(
            f"{len(cut):,} of {len(kept):,} recordings, such as {min(cut)}, are cut to {loaded.seconds:g} s, and {fate}"
        )
    return [sample._replace(label=None) if is_speech and sample.identity in cut else sample for sample in kept]


def _texts(loaded: LoadedModel, path: Path, wanted: ColumnNames, encoding: str | None) -> Iterator[Sample]:
    found: Iterator[Any] = texts.read(TextFile(path, encoding), wanted, tokens=loaded.tokens)
    for sample in found:
        is_pair = len(sample.content) > 1
        if loaded.task.name == "question answerer" and not is_pair:
            raise QuantizationError(
                f"{path} needs the columns question and context; name others by --text-column, twice"
            )
        yield sample._replace(group=sample.content[0]) if loaded.task.name == "reranker" and is_pair else sample


def _passages(loaded: LoadedModel, path: Path, wanted: ColumnNames, encoding: str | None) -> Iterator[Sample]:
    size = loaded.tokens * (windows.PASSAGE_PER_TOKEN if loaded.pad else _CHARACTERS_PER_TOKEN)
    template = chats.Template(loaded.template, loaded.as_text)
    return windows.passages(texts.documents(TextFile(path, encoding), wanted, template, size), size)


def _windows(loaded: LoadedModel, passages: list[Sample], path: Path) -> list[Sample]:
    """Cut passages into rows, and leave out those with a token that was added to the tokenizer and not to the model."""
    if loaded.pad is None:  # Its tokenizer is only a function from texts to a batch.
        return [sample._replace(content=(sample.identity,)) for sample in passages]
    found, rows = windows.cut(passages, loaded.preprocessor, loaded.tokens), rows_of(loaded.model)
    kept = [sample for sample in found if max(sample.tokens) < rows]
    if lost := sorted({max(sample.tokens) for sample in found} - {*range(rows)}):
        names = ", ".join(loaded.preprocessor.convert_ids_to_tokens(lost[:5]))
        cause = f"the model's embedding has no row for {names}"
        if not kept:
            raise QuantizationError(f"{cause}, and all of {path} needs one; use the tokenizer that it was trained with")
        warn(f"{path}: skipping {len(found) - len(kept):,} of {len(found):,} samples, since {cause}")
    return kept


_READERS = {
    "images": _Reader(
        lambda loaded, path, wanted, encoding: photos.read(path, loaded.classes),
        lambda loaded, drawn, path: photos.readable(drawn),
        media="image",
    ),
    "sounds": _Reader(_recordings, _usable_recordings, media="recording"),
    "tags": _Reader(
        lambda loaded, path, wanted, encoding: tags.read(TextFile(path, encoding), wanted, tokens=loaded.tokens),
        _warn_of_cuts,
    ),
    "texts": _Reader(_texts, _warn_of_cuts),
    "passages": _Reader(_passages, _windows),
}
