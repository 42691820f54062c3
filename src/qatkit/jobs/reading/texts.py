"""Samples from a table, JSON Lines or plain text."""

import itertools
import json
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from qatkit.errors import QuantizationError
from qatkit.jobs.reading import columns, tables
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Sample, warn

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".jsonl", ".ndjson", ".json")
_HEAD_ROWS = 100
_PASSAGE_PER_TOKEN = 5  # Characters. Most passages then fill their row.
_KEPT_PER_TOKEN = 64  # Characters. The tokenizer would cut off the rest anyway.
_ROW = re.compile(r"^-?\d{1,9} ?[,;|]|[,;|] ?-?\d{1,9}$")

Record = tuple[list[str], str | None]


def read(file: TextFile, wanted: columns.ColumnNames, *, tokens: int, passages: bool) -> Iterator[Sample]:
    """Yield the samples of a file, for a model that takes up to ``tokens`` of each.

    Plain text gives a sample for each line or, with ``passages``, for each stretch of about that many tokens.
    """
    suffix = file.path.suffix.lower()
    try:
        if suffix in _JSON or next((line for line in file if line.strip()), "").lstrip().startswith('{"'):
            table: tables.Table | None = _json_table(file)
        else:
            table = tables.read(file, wanted, may_be_prose=suffix not in _TABLES)
        if table is not None and not (passages and suffix not in (*_TABLES, *_JSON) and table.names[:1] == ["1"]):
            found = _records(table, wanted)
        elif wanted.texts or wanted.label:
            raise QuantizationError("it has no header with the column that you named")
        else:
            texts = _passages(file, tokens * _PASSAGE_PER_TOKEN) if passages else filter(None, map(str.strip, file))
            found = (([text], None) for text in texts)
        for parts, label in found if passages else _watched(found, file):
            content = tuple(part[: tokens * _KEPT_PER_TOKEN] for part in parts)
            yield Sample(content, label, "\n".join(content))
    except QuantizationError as error:
        if str(error).startswith(str(file.path)):
            raise
        raise QuantizationError(f"{file.path}{',' if str(error).startswith('line ') else ':'} {error}") from error


def _watched(found: Iterator[Record], file: TextFile) -> Iterator[Record]:
    """Say so if the texts look like whole rows of a table."""
    head = list(itertools.islice(found, _HEAD_ROWS))
    if len(head) > 1 and sum(not label and bool(_ROW.search(parts[0])) for parts, label in head) > 0.9 * len(head):
        warn(
            f"the texts in {file.path} start or end with a number and a delimiter; if it is a table, name it .csv, "
            "give it a header and quote its texts"
        )
    return itertools.chain(head, found)


def _records(table: tables.Table, wanted: columns.ColumnNames) -> Iterator[Record]:
    head = list(itertools.islice(table.rows, _HEAD_ROWS))
    if not head:
        return
    texts, label = columns.choose(table.names, head, wanted)
    for row in itertools.chain(head, table.rows):
        row = row + [""] * (len(table.names) - len(row))
        if any(parts := [row[index] for index in texts]):
            yield parts, None if label is None else row[label][:200] or None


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


def _json_table(file: TextFile) -> tables.Table:
    objects = (_json_object(number, line) for number, line in enumerate(file, 1) if line.strip())
    head = list(itertools.islice(objects, _HEAD_ROWS))
    names = {columns.plain(key): key for record in head for key in record}

    def cells(record: dict[str, Any]) -> list[str]:
        values = {columns.plain(key): value for key, value in record.items()}
        return [_cell(values.get(name)) for name in names]

    return tables.Table(list(names.values()), (cells(record) for record in itertools.chain(head, objects)))


def _json_object(number: int, line: str) -> dict[str, Any]:
    hint = "JSON Lines has one object on each line, with no brackets around them all"
    try:
        value = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"line {number}: it is not JSON ({getattr(error, 'msg', error)}); {hint}") from error
    if not isinstance(value, dict | str):
        raise QuantizationError(f"line {number}: it is no object; {hint}")
    return value if isinstance(value, dict) else {"text": value}


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):  # Such as the turns of a chat, of which only the words count.
        parts = value if isinstance(value, list) else [value.get(key) for key in ("content", "text", "value")]
        return "\n".join(filter(None, map(_cell, parts)))
    text = str(value).encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")).strip()
