"""A folder of recordings. Transcripts are in a table, in a text file beside each, or in LibriSpeech's lists.

Classes are in a table too, or are the names of the folders.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qatkit.jobs.reading import columns, texts
from qatkit.jobs.reading.lines import TextFile, suffix_of
from qatkit.jobs.reading.media import skipping
from qatkit.jobs.reading.media.folders import ClassFolders, files_in
from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import QuantizationError, explained, import_extra, warn

SHORTEST, LONGEST = 0.1, 30  # Seconds. The rest of a recording is cut off.
SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"}
_OTHER_SUFFIXES = {".m4a", ".aac", ".wma", ".webm", ".amr"}
_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}
_NAMES = ("filename", "file", "path", "audio", "audiofilepath", "audiopath")
_TRANSCRIPTS = ("transcription", "transcript", "text", "sentence")
_CLASSES = ("label", "category", "class", "target", "keyword", "word")
_TOKENS = 512


def _decoders() -> tuple[Any, Any]:
    return import_extra("soundfile", "hub", "reading sound"), import_extra("soxr", "hub", "reading sound")


def _advice(path: Path) -> str | None:
    return f"convert {path.suffix.lower()} to WAV or FLAC" if path.suffix.lower() in _OTHER_SUFFIXES else None


def read(
    folder: Path, wanted: columns.ColumnNames, encoding: str | None, classes: Sequence[Sequence[str]] | None = None
) -> Iterator[Sample]:
    """With the model's ``classes``, which may be empty, the labels are classes. Otherwise they are transcripts."""
    is_speech = classes is None
    paths = sorted(files_in(folder))
    sounds = list(skipping.in_known_formats(folder, paths, SUFFIXES, _advice, "recording"))
    stems = {path.with_suffix("") for path in sounds}
    wanted = wanted._replace(usual=[(name,) for name in _NAMES], usual_labels=_TRANSCRIPTS if is_speech else _CLASSES)
    said: dict[Path, str | None] = {}
    for path in paths:
        file = TextFile(path, encoding) if suffix_of(path) in {*_TABLES, *[".txt"] * is_speech} else None
        if file and file.suffix in _TABLES:
            for (name, *_), transcript, *_ in texts.read(file, wanted, tokens=_TOKENS):  # type: ignore[misc]
                named = path.parent / name.replace("\\", "/")
                said[named.with_suffix("") if named.suffix.lower() in SUFFIXES else named] = transcript
        elif file and path.with_suffix("") in stems:
            said[path.with_suffix("")] = " ".join(map(str.strip, file)).strip()
        elif file and path.name.lower().endswith(".trans.txt"):
            said |= {path.parent / name: words for name, _, words in (line.strip().partition(" ") for line in file)}
    by_name = {path.name: words for path, words in said.items()} if len({p.name for p in stems}) == len(stems) else {}
    labels = [said.get(path.with_suffix(""), by_name.get(path.stem)) or None for path in sounds]
    if classes is not None and not any(labels):
        labels = [sample.label for sample in map(ClassFolders(folder, classes, SUFFIXES).sample, sounds)]
    elif said and not any(labels):
        warn(f"no transcript in {folder} names one of its recordings, so the word error rate is not measured")
    for path, label in zip(sounds, labels, strict=True):
        yield Sample(path, label, path.relative_to(folder).with_suffix("").as_posix())


def load(path: Path, rate: int, seconds: float = LONGEST) -> Any:
    """Return one channel at so many samples a second."""
    soundfile, soxr = _decoders()
    with explained(f"{path}, which is no readable recording"), soundfile.SoundFile(path) as file:
        channels = file.read(math.ceil(seconds * file.samplerate), "float32", always_2d=True)
        wave = soxr.resample(channels.mean(1), file.samplerate, rate)
    if len(wave) < rate * SHORTEST:
        raise QuantizationError(f"{path}, which is shorter than a tenth of a second")
    return wave


def seconds_of(sample: Sample) -> float:
    return _decoders()[0].info(sample.content).duration


def readable(samples: list[Sample], rate: int) -> list[Sample]:
    _decoders()  # A missing package is an error, and no fault of each recording.
    return skipping.undamaged(samples, lambda path: load(path, rate), "recording")
