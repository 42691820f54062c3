"""Sentences with a tag for each word: CoNLL's columns, lists in a table or JSON Lines, or text without tags."""

import itertools
import re
from collections.abc import Iterator

from qatkit.jobs.reading import columns, records, texts
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import warn

_TAGGED = re.compile(r"(\S+)[ \t]+(?:.*[ \t])?(O|[BIESLU]-\S+)")
_MOSTLY = 0.9


def read(file: TextFile, wanted: columns.ColumnNames, *, tokens: int) -> Iterator[Sample]:
    """Yield each sentence with its words, and its tags, joined by spaces."""
    lines = () if file.is_parquet or records.is_json(file) else file
    head = list(itertools.islice(filter(None, map(str.strip, lines)), columns.HEAD_ROWS))
    if sum(bool(_TAGGED.fullmatch(line)) for line in head) > _MOSTLY * len(head) and not _are_rows(head):
        sentences = _conll(file)
    else:
        found = texts.read(file, wanted, tokens=tokens)
        sentences = ((_items(content[0]), _items(label or "")) for content, label, *_ in found)  # type: ignore[index]
    uneven = 0
    for words, tags in sentences:
        words, tags = words[:tokens], tags[:tokens]
        uneven += bool(tags) and len(tags) != len(words)
        if text := " ".join(words):
            yield Sample((text,), " ".join(tags) if len(tags) == len(words) else None, text)
    if uneven:
        warn(f"{file.path}: {uneven:,} sentences have another number of tags than of words, and are not scored by them")


def _are_rows(lines: list[str]) -> bool:
    """Whether lines hold whole sentences with their tags, and not a word each."""
    return sum(line.split()[-2:-1] == ["O"] for line in lines) > len(lines) / 2


def _conll(file: TextFile) -> Iterator[tuple[list[str], list[str]]]:
    for is_blank, lines in itertools.groupby(map(str.strip, file), key=lambda line: not line):
        found = [] if is_blank else [m for line in lines if (m := _TAGGED.fullmatch(line)) and m[1] != "-DOCSTART-"]
        yield [match[1] for match in found], [match[2] for match in found]


def _items(cell: str) -> list[str]:
    """A table holds a list as Python prints it, and JSON Lines has given an item on each line."""
    items = records.parsed(re.sub(r"(?<=['\"\d])\s+(?=['\"\d])", ",", cell))  # NumPy prints no commas.
    return ["_".join(str(item).split()) for item in items] if isinstance(items, list) else cell.split()
