"""Leaving out the images or recordings that can't be read, and telling the user which and why.

Those of a format without a decoder are counted while the folder is listed. A damaged file shows only when it is
decoded, which is done just for those that were drawn.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.printing import counted
from qatkit.support.progress import track

_EXAMPLES, _MOST_NAMED = 3, 20


def in_known_formats(
    folder: Path, paths: Iterable[Path], suffixes: Collection[str], advice_for: Callable[[Path], str | None], noun: str
) -> Iterator[Path]:
    """Yield the paths with one of ``suffixes``. Those that ``advice_for`` knows how to get read are counted instead."""
    counts, examples, found = Counter[str](), defaultdict[str, list[str]](list), False
    for path in paths:
        if advice := advice_for(path):
            counts[advice] += 1
            examples[advice] = sorted([*examples[advice], str(path)])[:_EXAMPLES]
        elif path.suffix.lower() in suffixes:
            found = True
            yield path
    notes = [
        f"{counted(count, noun)} ({', '.join(examples[advice] + ['…'] * (count > _EXAMPLES))}): {advice}"
        for advice, count in counts.most_common()
    ]
    if notes and not found:
        raise QuantizationError(f"{folder} holds no readable {noun}, only {'; and '.join(notes)}")
    for note in notes:
        warn(f"skipping {note}")


def undamaged(samples: list[Sample], load: Callable[[Any], object], noun: str) -> list[Sample]:
    """Name and leave out the files that ``load`` refuses."""
    kept, skipped = [], 0
    for sample in track(samples, f"Checking {noun}s"):
        try:
            load(sample.content)
            kept.append(sample)
        except QuantizationError as error:
            skipped += 1
            if skipped <= _MOST_NAMED:
                warn(f"skipping {error}")
    if skipped > _MOST_NAMED:
        warn(f"skipping {skipped - _MOST_NAMED:,} more {noun}s that can't be read")
    return kept
