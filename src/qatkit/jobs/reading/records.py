"""A table of any format as rows with named values, and the texts and the label of each."""

import ast
import contextlib
import gzip
import io
import itertools
import json
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from qatkit.jobs.reading import columns, lines, tables
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.samples import Record, Row
from qatkit.support import files
from qatkit.support.errors import QuantizationError, explained, warn

_MOST_KEYS = 200  # Of those with no usual name. A file may have a new one on every line.
_PART, _FIRST_LINE = 1 << 16, 1 << 20  # Characters that are read at once, and to tell JSON Lines from an array.
_PARQUET_ROWS = 64


class Table(NamedTuple):
    """The columns are chosen from ``surveyed``: the first rows or, where any may bring a new key, all once more."""

    rows: Iterable[Row]
    surveyed: Iterable[Row]


def is_json(file: TextFile) -> bool:
    if file.is_parquet:
        return False
    start = "".join(_first_lines(file, 3, _PART))
    return file.suffix in (".jsonl", ".ndjson", ".json") or bool(re.match(r'\[?\s*\{\s*"', start))


def _first_lines(file: TextFile, count: int, size: int) -> list[str]:
    """Blank ones do not count, and one of over ``size`` characters counts as several."""
    return [*itertools.islice(filter(None, (part.strip() for _, part in file.parts(size))), count)]


def read(file: TextFile, wanted: columns.ColumnNames, *, needs_header: bool) -> Table | None:
    """Return None for plain text."""
    if is_json(file):
        return Table(_json(file), _json(file))
    rows = _parquet(file) if file.is_parquet else tables.read(file, wanted, needs_header=needs_header)
    if rows is None:
        if wanted.texts or wanted.label:
            raise file.error("it has no header with the column that you named")
        return None
    head = list(itertools.islice(rows, columns.HEAD_ROWS))
    return Table(itertools.chain(head, rows), head)


@contextlib.contextmanager
def _unpacked(file: TextFile) -> Iterator[Path]:
    """Parquet is read out of order, which gzip can't serve."""
    if not file.is_packed:
        yield file.path
        return
    with files.scratch() as folder:
        with gzip.open(file.path) as packed, (folder / "unpacked").open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        yield folder / "unpacked"


def _parquet(file: TextFile) -> Iterator[Row]:
    from pyarrow import parquet

    with (
        _unpacked(file) as path,
        explained(f"{file.path} is damaged"),
        parquet.ParquetFile(path, buffer_size=_PART, pre_buffer=False) as table,
    ):
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        file.check_packing(file.path.stat().st_size, sum(group.total_byte_size for group in groups))
        rows = (row for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json(file: TextFile) -> Iterator[Row]:
    first, *more = _first_lines(file, 2, _FIRST_LINE) or [""]
    is_array = first.startswith("[") and not (more and first.endswith("]"))
    is_by_line = (
        not is_array and first != "{" and (file.suffix != ".json" or not first or (more and first[-1] in '}]"'))
    )
    values = _json_lines(file) if is_by_line else _json_document(file, "item" if is_array else "")
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and not (is_array or is_by_line) and isinstance(head[0][1], dict):
        head = [(f"record {number}", value) for number, value in enumerate(_unwrapped(head[0][1]), 1)]
    for place, value in itertools.chain(head, values):
        if not isinstance(value, dict | str) and not (
            isinstance(value, list) and isinstance(next(iter(value), 0), dict)
        ):
            raise file.error("it is no object, string or list of messages", place)
        yield place, value if isinstance(value, dict) else {"text": value}


def _json_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        try:
            yield from [(f"line {number}", json.loads(line, strict=False))] if line.strip() else ()
        except (ValueError, RecursionError) as error:
            problem = f"it is not JSON ({getattr(error, 'msg', error)}); JSON Lines has an object on each line"
            raise file.error(problem, f"line {number}") from error


def _json_document(file: TextFile, prefix: str) -> Iterator[tuple[str, Any]]:
    """Stream an array, or objects of several lines."""
    import ijson

    parts, line, unfinished = (part for part in file.parts(_PART) if part[1]), 1, 0

    def more(size: int) -> bytes:
        nonlocal line, unfinished
        line, part = next(parts, (line, "")) if size else (line, "")
        if (unfinished := unfinished + len(part)) > lines.LONGEST_LINE + _PART:
            problem = f"a record has over {lines.LONGEST_LINE:,} characters, the limit"
            raise file.error(f"{problem}; save the samples as one array, or as JSON Lines", f"line {line}")
        return part.encode()

    number = 0
    try:
        for number, value in enumerate(ijson.items(SimpleNamespace(read=more), prefix, multiple_values=True), 1):
            unfinished = 0
            yield f"record {number}", value
    except (ijson.JSONError, UnicodeError) as error:
        if (whole := _as_python_reads(file)) is None:
            raise file.error(f"it is not JSON ({' '.join(str(error).split())[:140]})", f"line {line}") from error
        rest = (whole if prefix else [whole])[number:]
        yield from ((f"record {index}", value) for index, value in enumerate(rest, number + 1))


def _as_python_reads(file: TextFile) -> Any:
    """Python writes NaN for a table's empty cells, which ijson refuses. Such a file is read at once, if it is small."""
    text = io.StringIO()
    for _, part in file.parts(_PART):
        text.write(part)
        if text.tell() > lines.LONGEST_LINE:
            return None
    with contextlib.suppress(ValueError):
        return json.loads(text.getvalue())
    return None


def _unwrapped(whole: dict[str, Any]) -> list[Any]:
    """Return the rows in a file's only object: a list under one key, or else a column under each, as from pandas."""
    names, rows = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and not {"role", "from"} & lists[0][0].keys():
        return lists[0]
    found = [[*value.values()] if isinstance(value, dict) else value for value in whole.values()]
    if lists or not all(isinstance(column, list) and len(column) == len(found[0]) for column in found):
        return [whole]
    return [dict(zip(whole, row, strict=True)) for row in zip(*found, strict=True)]


def cell(value: Any) -> str:
    """Return a value's words. Those of a list, such as the turns of a chat, are on a line each."""
    if isinstance(value, list | dict):
        parts = value if isinstance(value, list) else [value.get(key) for key in ("content", "text", "value")]
        return "\n".join(filter(None, map(cell, parts)))
    if value is None or value != value:
        return ""
    data = value if isinstance(value, bytes) else str(value).encode(errors="replace")  # JSON can hold lone surrogates.
    return unicodedata.normalize("NFC", data.decode(errors="replace").replace("\r\n", "\n")).strip()


def parsed(value: Any) -> Any:
    """Lists and objects may be stored as JSON in a string or, in a table, as Python prints them."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _survey(rows: Iterable[Row], wanted: columns.ColumnNames) -> list[columns.Column]:
    found: dict[str, list[str]] = {}
    counts, known = Counter[str](), {*itertools.chain(*wanted.text_names()), *wanted.label_names()}
    known |= {f"{name}s" for name in known}
    for _, row in rows:
        for name, value in row.items():
            if name in found or len(found) < _MOST_KEYS or columns.plain(name) in known:
                counts[name] += value not in (None, "")
                if len(values := found.setdefault(name, [])) < columns.HEAD_ROWS and (text := cell(value)):
                    values.append(text[: columns.HEAD_CHARACTERS])
    return [columns.Column(name, values, counts[name] / (len(values) or 1)) for name, values in found.items()]


def chosen(
    table: Table,
    wanted: columns.ColumnNames,
    file: TextFile,
    whole: Callable[[dict[str, Any]], str | None] | None = None,
    text: Callable[[Any], str] = cell,
) -> Iterator[Record]:
    """Yield each row's texts and label. ``whole`` gives a language model the one text of a row, where it can."""
    names: list[str] = []
    label, first, lacking = None, "", 0
    for place, row in table.rows:
        if whole and not wanted.texts and (joined := _at(file, place, whole, row)) is not None:
            yield from [([joined], None)] if joined else ()
            continue
        if not names:
            choose = partial(columns.choose, wanted=wanted, labelled=whole is None)
            names, label = _at(file, "", choose, _survey(table.surveyed, wanted))
        keys = [columns.find(row, name) for name in names]
        if not any(keys) and (wanted.texts or len(keys := [*columns.usual_texts([*row], wanted)]) != len(names)):
            first, lacking = first or place, lacking + any(map(cell, row.values()))
        elif any(parts := [_at(file, place, text, row.get(key or "")) for key in keys]):
            yield parts, label and cell(row.get(columns.find(row, label) or ""))
    if lacking:
        warn(
            f"{file.path}: skipping the rows that have no key {names[0][:40]!r}: {lacking:,}, from {first} on; give "
            "the text one key throughout, or choose another with --text-column"
        )


def _at(file: TextFile, place: str, read: Callable[[Any], Any], value: Any) -> Any:
    """Call a function that knows nothing of the file, and add the file and the place to its errors."""
    try:
        return read(value)
    except QuantizationError as error:
        raise file.error(error, place) from error
