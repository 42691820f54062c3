"""Samples from a table or plain text."""

import itertools
import re
from collections.abc import Iterable, Iterator

from qatkit.jobs.reading import chats, columns, records
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import LONGEST_CLASS, Record, Sample
from qatkit.support.errors import explained, warn

_KEPT_PER_TOKEN = 64  # Characters. The tokenizer would cut off the rest anyway.
_TOO_DEEP = "its values are nested too deeply"
_ROW = re.compile(r"^-?\d{1,9} ?[,;|]|[,;|] ?-?\d{1,9}$")


def read(file: TextFile, wanted: columns.ColumnNames, *, tokens: int) -> Iterator[Sample]:
    """Yield a sample for each row or line, for a model that takes up to ``tokens`` of each."""
    longest = tokens * _KEPT_PER_TOKEN if wanted.usual_labels else LONGEST_CLASS
    with explained(f"{file.path}: {_TOO_DEEP}", (RecursionError,)):
        table = records.read(file, wanted, needs_header=False)
        lines = (([text], None) for text in filter(None, map(str.strip, file)))
        for parts, label in _watched(records.chosen(table, wanted, file) if table else lines, file):
            content = tuple(part[: tokens * _KEPT_PER_TOKEN] for part in parts)
            yield Sample(content, label[:longest] if label else None, "\n".join(content))


def documents(file: TextFile, wanted: columns.ColumnNames, template: chats.Template, size: int) -> Iterator[str]:
    """Yield a language model's texts, whole. Plain text gives passages of about ``size`` characters, or of a line."""
    known = wanted._replace(usual=[(name,) for name in (*chats.CHATS, *chats.ASKING)], usual_labels=chats.ANSWERING)
    with explained(f"{file.path}: {_TOO_DEEP}", (RecursionError,)):
        if table := records.read(file, known, needs_header=True):
            found = records.chosen(table, wanted, file, template.row, template.value)
            yield from ("\n".join(parts) for parts, _ in found)
        else:
            yield from _passages(file, size)


def _watched(found: Iterator[Record], file: TextFile) -> Iterator[Record]:
    """Say so if the texts look like whole rows of a table."""
    head = list(itertools.islice(found, columns.HEAD_ROWS))
    if len(head) > 1 and sum(not label and bool(_ROW.search(parts[0])) for parts, label in head) > 0.9 * len(head):
        warn(
            f"the texts in {file.path} start or end with a number and a delimiter; if it is a table, name it .csv, "
            "give it a header and quote its texts"
        )
    return itertools.chain(head, found)


def _passages(lines: Iterable[str], size: int) -> Iterator[str]:
    gathered, length = list[str](), 0
    for line in filter(None, map(str.rstrip, lines)):
        if gathered and length + len(line) > size:
            yield "\n".join(gathered)
            gathered, length = [], 0
        gathered.append(line)
        length += len(line) + 1
    if gathered:
        yield "\n".join(gathered)
