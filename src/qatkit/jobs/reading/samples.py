"""Samples, and a repeatable random choice of them in bounded memory."""

import hashlib
import heapq
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from qatkit.errors import QuantizationWarning

_MOST_LABELS = 100_000

Record = tuple[list[str], str | None]  # A row's texts and its label.


class Sample(NamedTuple):
    """An image's path, or one or two texts.

    Attributes:
        identity: what decides its place in the random order, whatever the file's order and format.
    """

    content: Path | tuple[str, ...]
    label: str | None
    identity: str


class Subset(NamedTuple):
    """Some samples in random order, out of ``total``, which have each of ``labels`` so often."""

    samples: list[Sample]
    total: int
    labels: Counter[str]


def draw(samples: Iterable[Sample], count: int) -> Subset:
    """Keep the samples whose identities hash lowest. Data is often sorted by class, so its start would not do.

    Second copies come after all the first ones, and so on.
    """
    total, labels, copies = 0, Counter[str](), Counter[str]()
    heap: list[tuple[int, int, int, Sample]] = []  # Negated, so that the last in the order is on top.
    for total, sample in enumerate(samples, 1):
        if sample.label is not None and len(labels) < _MOST_LABELS:
            labels[sample.label] += 1
        digest = hashlib.blake2b(sample.identity.encode(errors="backslashreplace"), digest_size=8).digest()
        heapq.heappush(heap, (-copies[sample.identity], -int.from_bytes(digest), -total, sample))
        copies[sample.identity] += 1
        if len(heap) > count:
            dropped = heapq.heappop(heap)[-1].identity
            copies[dropped] -= 1
            if not copies[dropped]:
                del copies[dropped]
    return Subset([entry[-1] for entry in sorted(heap, reverse=True)], total, labels)


def warn(message: str) -> None:
    warnings.warn(message, QuantizationWarning, stacklevel=2)
