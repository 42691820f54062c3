"""Samples, and a repeatable random choice of them in bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_MOST_LABELS, LONGEST_CLASS = 100_000, 200

Row = tuple[str, dict[str, Any]]  # Its place in the file, and its values by name.
Record = tuple[list[str], str | None]  # A row's texts and its label.


class Sample(NamedTuple):
    """The path of an image or a sound, one or two texts, or a row of arrays.

    Attributes:
        identity: what decides its place in the random order, whatever the file's order and format.
        group: if set, it decides in the place of that, so that a query's documents stay together.
        reply: for an encoder-decoder, the tokens that the float model writes for it.
        document: for a part of a long text, what it has in common with the other parts.
        tokens: for a language model, the row that it sees.
        white: for an image of 16-bit greys, the value of white.
    """

    content: Path | tuple[Any, ...]
    label: str | None
    identity: str
    group: str = ""
    reply: tuple[int, ...] = ()
    document: str = ""
    tokens: Sequence[int] = ()
    white: int | None = None

    @property
    def whole(self) -> str:
        """Name what is held out or trained on together: its document or, without one, all its copies."""
        return self.document or self.identity


class Subset(NamedTuple):
    """Some samples in random order, out of ``total``, which have each of ``labels`` so often."""

    samples: list[Sample]
    total: int
    labels: Counter[str]


def random_subset(samples: Iterable[Sample], count: int) -> Subset:
    """Keep the samples whose identities hash lowest. Data is often sorted by class, so its start would not do.

    Second copies come after all the first ones, and so on.
    """
    total, labels, copies = 0, Counter[str](), Counter[str]()
    heap: list[tuple[int, int, int, Sample]] = []  # Negated, so that the last in the order is on top.
    for total, sample in enumerate(samples, 1):
        if sample.label is not None and len(labels) < _MOST_LABELS and len(sample.label) <= LONGEST_CLASS:
            labels[sample.label] += 1
        digest = b"".join(map(hashed, (sample.group or sample.identity, sample.identity)))
        heapq.heappush(heap, (-copies[sample.identity], -int.from_bytes(digest), -total, sample))
        copies[sample.identity] += 1
        if len(heap) > count:
            dropped = heapq.heappop(heap)[-1].identity
            copies[dropped] -= 1
            if not copies[dropped]:
                del copies[dropped]
    return Subset([entry[-1] for entry in sorted(heap, reverse=True)], total, labels)


def hashed(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
