"""CSV and TSV files: the delimiter, the quoting, and the rows between the header and the footer."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from qatkit.jobs.reading import columns, headers
from qatkit.jobs.reading.lines import LONGEST_LINE, TextFile
from qatkit.jobs.reading.samples import Row
from qatkit.support.errors import QuantizationError, warn

_DELIMITERS = ",\t;|"
_HEAD_LINES, _MOST_FOOTER_ROWS = 2000, 5
_EVEN = 0.8  # The share of the rows that a delimiter must split alike.

Cells = tuple[int, list[str]]  # With their line's number.


def _rows(file: TextFile, delimiter: str, *, quotes: bool = True, head: list[str] | None = None) -> Iterator[Cells]:
    """Yield the rows of the file or, leniently, those of its ``head``, which may end inside a quote."""
    csv.field_size_limit(LONGEST_LINE)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    # A strict reader, which alone notices a quote that is left open, takes no spaces after a closing one.
    unpadded = partial(re.compile(rf'(?<!")("(?:"")*+) ++(?=[{delimiter}\n])').sub, r"\1")
    lines = (unpadded(line) if '" ' in line else line for line in (file if head is None else head))
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=head is None)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.error(
            f'a quote is not closed properly ({error}); within quotes, write " as ""', f"line {line}"
        ) from error


def _has_quoting(file: TextFile, delimiter: str) -> bool:
    """Whether quotes enclose fields. Between tabs they are often just part of the text, and then do not pair up."""
    try:
        return delimiter != "\t" or not any("\t" in c and "\n" in c for _, row in _rows(file, delimiter) for c in row)
    except QuantizationError as error:
        if not isinstance(error.__cause__, csv.Error):
            raise
        return False


def _fit(rows: list[list[str]], wanted: columns.ColumnNames) -> tuple[bool, float]:
    """Rate a delimiter: whether it splits a known header, and the share of the rows that it splits alike."""
    index = headers.find(rows, wanted)
    widths = [len(row) for row in rows[index or 0 :]]
    width = widths[0] if index is not None else statistics.mode(widths or [0])
    named = index is not None and bool(headers.known_names(rows[index], wanted))
    return (named, widths.count(width) / len(widths)) if width > 1 else (False, 0)


def _delimiter(file: TextFile, wanted: columns.ColumnNames, may_be_prose: bool) -> str | None:
    lines, size = [], 0
    for line in itertools.islice(file, _HEAD_LINES):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_LINE // 10:
            break
    heads = {}
    for delimiter in dict.fromkeys(("," if file.suffix == ".csv" else "\t") + _DELIMITERS):
        rows = _rows(file, delimiter, quotes=delimiter != "\t", head=lines)
        heads[delimiter] = [row for _, row in itertools.islice(rows, columns.HEAD_ROWS)]
    delimiter = max(heads, key=lambda delimiter: _fit(heads[delimiter], wanted))
    named, evenness = _fit(heads[delimiter], wanted)
    if may_be_prose:
        return delimiter if evenness >= _EVEN and (named or (delimiter == "\t" and evenness == 1)) else None
    is_one_column = evenness < _EVEN and (not named or headers.find(heads["\t"], wanted) is not None)
    return "\t" if is_one_column else delimiter  # Then commas are part of the text.


def read(file: TextFile, wanted: columns.ColumnNames, *, needs_header: bool) -> Iterator[Row] | None:
    """Return the rows. Columns without a name are numbered from 1.

    Return None for a file that is not named as a table, if it shows no sure sign of columns, or of a header where it
    ``needs_header``.
    """
    may_be_prose = file.suffix not in (".csv", ".tsv", ".tab")
    if (delimiter := _delimiter(file, wanted, may_be_prose)) is None:
        return None
    rows = _rows(file, delimiter, quotes=_has_quoting(file, delimiter))
    if not (head := list(itertools.islice(rows, columns.HEAD_ROWS))):
        return iter(())
    header, start = headers.split([row for _, row in head], wanted)
    if may_be_prose and needs_header and not any(header):
        return None
    if len(header) == 1 and header[0] and not headers.known_names(header, wanted):
        warn(f"{file.path}: taking {header[0]!r} as the header; if it is a sample, put the line 'text' above it")
    return _named(_above_footer(itertools.chain(head[start:], rows), file), header, file)


def _above_footer(rows: Iterable[Cells], file: TextFile) -> Iterator[Cells]:
    held, fewest = list[Cells](), 0
    for line, row in rows:
        if fewest and len(held) < _MOST_FOOTER_ROWS and headers.is_footer(row, fewest):
            held.append((line, row))
        else:
            yield from (*held, (line, row))
            held, fewest = [], min(fewest or len(row), len(row))
    if held:
        warn(f"{file.path}: skipping the footer, from line {held[0][0]} on: {' '.join(held[0][1]).strip()[:40]!r}")


def _named(rows: Iterable[Cells], header: list[str], file: TextFile) -> Iterator[Row]:
    names = [name if name and name not in header[:i] else str(i + 1) for i, name in enumerate(header)]
    for line, row in rows:
        if any(row[len(header) :]):
            problem = f"it has {len(row)} fields, and the table {len(header)}"
            raise file.error(f"{problem}; put a text that holds the delimiter in quotes", f"line {line}")
        if row != header:  # Files that were joined repeat it.
            yield f"line {line}", dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
