"""CSV and TSV files: the delimiter, the quoting, the header, and then the rows."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qatkit.cli.reading import columns
from qatkit.cli.reading.lines import LONGEST_LINE, TextFile
from qatkit.errors import QuantizationError

_DELIMITERS = ",\t;|"
_HEAD_ROWS, _HEAD_LINES = 100, 2000
_MOST_TITLE_ROWS, _MOST_UNKNOWN_TITLE_ROWS = 20, 3
_EVEN = 0.8  # The share of the rows that a delimiter must split alike.

Row = tuple[int, list[str]]


class Table(NamedTuple):
    """Column names, and the rows below them with their line numbers. Without a header, the names count from 1."""

    names: list[str]
    rows: Iterator[Row]


def _rows(lines: Iterable[str], delimiter: str, *, quotes: bool = True, strict: bool = True) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_LINE)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise QuantizationError(
            f'line {line}: a quote is not closed properly ({error}); within quotes, write " as ""'
        ) from error


def _has_quoting(file: TextFile, delimiter: str) -> bool:
    """Whether quotes enclose fields. Between tabs they are often just part of the text, and then do not pair up."""
    if delimiter != "\t":
        return True
    try:
        return not any("\t" in cell and "\n" in cell for _, row in _rows(file, delimiter) for cell in row)
    except QuantizationError as error:
        if not isinstance(error.__cause__, csv.Error):
            raise
        return False


def _head(lines: list[str], delimiter: str) -> list[list[str]]:
    rows = _rows(lines, delimiter, quotes=delimiter != "\t", strict=False)
    return [row for _, row in itertools.islice(rows, _HEAD_ROWS)]


def _header_index(rows: list[list[str]], wanted: columns.Wanted) -> int | None:
    """Find the row with known column names. A title may hold such a word too, but is less like a header."""
    filled = [sum(map(bool, row)) for row in rows]

    def likeness(index: int) -> tuple[int, bool, bool]:
        known = columns.known_names(rows[index], wanted)
        return known, filled[index] > 1, not known or not _is_data(rows[index], rows)

    index = max(range(min(len(rows), _MOST_TITLE_ROWS)), key=likeness, default=None)
    if index is None:
        return None
    if likeness(index)[0] < 2 and (unknown := _last_above_data(rows)) is not None:
        return max(unknown, index) if likeness(index)[0] and not _is_data(rows[index], rows) else unknown
    if not likeness(index)[0]:
        return None
    if filled[index] == 1 and index:  # Below a title, or else a text that happens to be such a word.
        return index if index <= 3 and statistics.mode(filled) == 1 else None
    return None if index and likeness(index) == (1, True, False) else index


def _last_above_data(rows: list[list[str]]) -> int | None:
    """Find a header by its form: a few short names, above rows that all have a number or a label."""
    if rows and [cell for cell in rows[0] if cell] == [str(i) for i in range(sum(map(bool, rows[0])))] != ["0"]:
        return 0  # Columns without names, as pandas writes them.
    for index in reversed(range(min(len(rows) - 1, _MOST_UNKNOWN_TITLE_ROWS + 1))):
        row, below = rows[index], rows[index + 1 :]
        if sum(map(bool, row)) > 1 and all(len(cell) <= 30 and cell.count(" ") < 3 for cell in row):
            alike = sum(len(other) == len(row) and _is_data(other, below) for other in below)
            if alike >= _EVEN * len(below) and not _is_data(row, rows):
                return index
    return None


def _is_data(row: list[str], rows: list[list[str]]) -> bool:
    """Whether a row is like the others: its label comes again, or it has a number."""
    others = [other for other in rows if other is not row and other != row]
    again = any(cell and [cell] == other[i : i + 1] for i, cell in enumerate(row) for other in others)
    return again or any(re.fullmatch(r"-?\d+([.,]\d+)?", cell) for cell in row)


def _fit(rows: list[list[str]], wanted: columns.Wanted) -> tuple[bool, float]:
    """Rate a delimiter: whether it splits a known header, and the share of the rows that it splits alike."""
    index = _header_index(rows, wanted)
    widths = [len(row) for row in rows[index or 0 :]]
    width = widths[0] if index is not None else statistics.mode(widths or [0])
    named = index is not None and bool(columns.known_names(rows[index], wanted))
    return (named, widths.count(width) / len(widths)) if width > 1 else (False, 0)


def read(file: TextFile, wanted: columns.Wanted, *, may_be_prose: bool) -> Table | None:
    """Return the table, or None for a file that ``may_be_prose`` and shows no sure sign of columns."""
    lines = list(itertools.islice(_within(file, LONGEST_LINE), _HEAD_LINES))
    usual = "\t" if may_be_prose or file.path.suffix.lower() != ".csv" else ","
    heads = {delimiter: _head(lines, delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)}
    fits = {delimiter: _fit(rows, wanted) for delimiter, rows in heads.items()}
    delimiter = max(fits, key=fits.__getitem__)
    named, evenness = fits[delimiter]
    if may_be_prose and not (evenness >= _EVEN and (named or (delimiter == "\t" and evenness == 1))):
        return None
    has_lone_header = _header_index(heads["\t"], wanted) is not None
    if evenness < _EVEN and (has_lone_header or not named):
        delimiter = "\t"  # One column, in which commas are part of the text.
    rows = _rows(file, delimiter, quotes=_has_quoting(file, delimiter))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not head:
        return Table([], rows)
    cells = [row for _, row in head]
    start = _header_index(cells, wanted)
    if start is None:
        filled = statistics.mode(sum(map(bool, row)) for row in cells)
        start = next(i for i, row in enumerate(cells) if sum(map(bool, row)) >= min(filled, 2))
        if filled == 1 or _is_data(cells[start], cells):
            width = statistics.mode(map(len, cells))
            return Table(
                [str(i + 1) for i in range(width)], _checked(itertools.chain(head[start:], rows), [""] * width)
            )
    return Table(cells[start], _checked(itertools.chain(head[start + 1 :], rows), cells[start]))


def _within(lines: Iterable[str], characters: int) -> Iterator[str]:
    for line in lines:
        characters -= len(line)
        if characters < -1:
            return
        yield line


def _checked(rows: Iterable[Row], header: list[str]) -> Iterator[Row]:
    for line, row in rows:
        if any(row[len(header) :]):
            raise QuantizationError(
                f"line {line}: it has {len(row)} fields, and the table {len(header)}; put a text that holds the "
                "delimiter in quotes"
            )
        if row != header:  # Files that were joined repeat it.
            yield line, row
