"""CSV and TSV files: the delimiter, the quoting, and then the rows."""

import csv
import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qatkit.errors import QuantizationError
from qatkit.jobs.reading import columns, headers
from qatkit.jobs.reading.lines import LONGEST_LINE, TextFile

_DELIMITERS = ",\t;|"
_HEAD_ROWS, _HEAD_LINES = 100, 2000
_EVEN = 0.8  # The share of the rows that a delimiter must split alike.

Row = tuple[int, list[str]]  # With its line's number.


class Table(NamedTuple):
    """Column names, and the rows below them. Without a header, the names count from 1."""

    names: list[str]
    rows: Iterator[list[str]]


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


def _fit(rows: list[list[str]], wanted: columns.ColumnNames) -> tuple[bool, float]:
    """Rate a delimiter: whether it splits a known header, and the share of the rows that it splits alike."""
    index = headers.find(rows, wanted)
    widths = [len(row) for row in rows[index or 0 :]]
    width = widths[0] if index is not None else statistics.mode(widths or [0])
    named = index is not None and bool(columns.known_names(rows[index], wanted))
    return (named, widths.count(width) / len(widths)) if width > 1 else (False, 0)


def read(file: TextFile, wanted: columns.ColumnNames, *, may_be_prose: bool) -> Table | None:
    """Return the table, or None for a file that ``may_be_prose`` and shows no sure sign of columns."""
    lines = list(itertools.islice(_within(file, LONGEST_LINE), _HEAD_LINES))
    usual = "\t" if may_be_prose or file.path.suffix.lower() != ".csv" else ","
    heads = {delimiter: _head(lines, delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)}
    fits = {delimiter: _fit(rows, wanted) for delimiter, rows in heads.items()}
    delimiter = max(fits, key=fits.__getitem__)
    named, evenness = fits[delimiter]
    if may_be_prose and not (evenness >= _EVEN and (named or (delimiter == "\t" and evenness == 1))):
        return None
    has_lone_header = headers.find(heads["\t"], wanted) is not None
    if evenness < _EVEN and (has_lone_header or not named):
        delimiter = "\t"  # One column, in which commas are part of the text.
    rows = _rows(file, delimiter, quotes=_has_quoting(file, delimiter))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not head:
        return Table([], iter(()))
    cells = [row for _, row in head]
    start = headers.find(cells, wanted)
    if start is None:
        filled = statistics.mode(sum(map(bool, row)) for row in cells)
        start = next(i for i, row in enumerate(cells) if sum(map(bool, row)) >= min(filled, 2))
        if filled == 1 or headers.is_data(cells[start], cells):
            width = statistics.mode(map(len, cells))
            names = [str(i + 1) for i in range(width)]
            return Table(names, _checked(itertools.chain(head[start:], rows), [""] * width))
    return Table(cells[start], _checked(itertools.chain(head[start + 1 :], rows), cells[start]))


def _within(lines: Iterable[str], characters: int) -> Iterator[str]:
    for line in lines:
        characters -= len(line)
        if characters < -1:
            return
        yield line


def _checked(rows: Iterable[Row], header: list[str]) -> Iterator[list[str]]:
    for line, row in rows:
        if any(row[len(header) :]):
            raise QuantizationError(
                f"line {line}: it has {len(row)} fields, and the table {len(header)}; put a text that holds the "
                "delimiter in quotes"
            )
        if row != header:  # Files that were joined repeat it.
            yield row
