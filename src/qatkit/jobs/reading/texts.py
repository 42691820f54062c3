"""Samples from a table, JSON Lines or plain text."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator

from qatkit.errors import QuantizationError
from qatkit.jobs.reading import columns, jsonl, tables
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import LONGEST_CLASS, Record, Sample, warn

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".jsonl", ".ndjson", ".json")
_PASSAGE_PER_TOKEN = 5  # Characters. Most passages then fill their row.
_KEPT_PER_TOKEN = 64  # Characters. The tokenizer would cut off the rest anyway.
_ROW = re.compile(r"^-?\d{1,9} ?[,;|]|[,;|] ?-?\d{1,9}$")


def read(
    file: TextFile, wanted: columns.ColumnNames, *, tokens: int, passages: bool, chat: jsonl.Chat = lambda turns: None
) -> Iterator[Sample]:
    """Yield the samples of a file, for a model that takes up to ``tokens`` of each.

    Plain text gives a sample for each line or, with ``passages``, for each stretch of about that many tokens.
    """
    suffix, longest = file.path.suffix.lower(), tokens * _KEPT_PER_TOKEN if wanted.usual_labels else LONGEST_CLASS
    try:
        if suffix in _JSON or next((line for line in file if line.strip()), "").lstrip().startswith('{"'):
            found = jsonl.read(file, wanted, chat)
        elif (table := tables.read(file, wanted, may_be_prose=suffix not in _TABLES)) is not None and not (
            passages and suffix not in _TABLES and table.names[:1] == ["1"]
        ):
            found = _records(table, wanted)
        elif wanted.texts or wanted.label:
            raise QuantizationError("it has no header with the column that you named")
        else:
            texts = _passages(file, tokens * _PASSAGE_PER_TOKEN) if passages else filter(None, map(str.strip, file))
            found = (([text], None) for text in texts)
        for parts, label in found if passages else _watched(found, file):
            content = tuple(part[: tokens * _KEPT_PER_TOKEN] for part in parts)
            yield Sample(content, label[:longest] if label else None, "\n".join(content))
    except QuantizationError as error:
        if str(error).startswith(str(file.path)):
            raise
        raise QuantizationError(f"{file.path}{',' if str(error).startswith('line ') else ':'} {error}") from error


def _watched(found: Iterator[Record], file: TextFile) -> Iterator[Record]:
    """Say so if the texts look like whole rows of a table."""
    head = list(itertools.islice(found, columns.HEAD_ROWS))
    if len(head) > 1 and sum(not label and bool(_ROW.search(parts[0])) for parts, label in head) > 0.9 * len(head):
        warn(
            f"the texts in {file.path} start or end with a number and a delimiter; if it is a table, name it .csv, "
            "give it a header and quote its texts"
        )
    return itertools.chain(head, found)


def _records(table: tables.Table, wanted: columns.ColumnNames) -> Iterator[Record]:
    head = list(itertools.islice(table.rows, columns.HEAD_ROWS))
    if not head:
        return
    values = ([row[i] for row in head if i < len(row) and row[i]] for i in range(len(table.names)))
    texts, label = columns.choose(list(map(columns.Column, table.names, values)), wanted)
    for row in itertools.chain(head, table.rows):
        row = row + [""] * (len(table.names) - len(row))
        if any(parts := [row[index] for index in texts]):
            yield parts, None if label is None else row[label]


def _passages(lines: Iterable[str], size: int) -> Iterator[str]:
    gathered, length = [], 0
    for line in filter(None, map(str.rstrip, lines)):
        for piece in textwrap.wrap(line, size) if len(line) > 2 * size else [line]:
            gathered.append(piece)
            length += len(piece)
            if length >= 0.9 * size:
                yield "\n".join(gathered)
                gathered, length = [], 0
    if gathered:
        yield "\n".join(gathered)
