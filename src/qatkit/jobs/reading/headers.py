"""Telling a table's header from the titles above it and the rows below it."""

import re
import statistics

from qatkit.jobs.reading import columns

_MOST_TITLE_ROWS, _MOST_UNKNOWN_TITLE_ROWS = 20, 3
_MOSTLY = 0.8


def find(rows: list[list[str]], wanted: columns.ColumnNames) -> int | None:
    """Return the header's index, if there is one. A title may hold a known name too, but is less like a header."""
    filled = [sum(map(bool, row)) for row in rows]

    def likeness(index: int) -> tuple[int, bool, bool]:
        known = columns.known_names(rows[index], wanted)
        return known, filled[index] > 1, not known or not is_data(rows[index], rows)

    index = max(range(min(len(rows), _MOST_TITLE_ROWS)), key=likeness, default=None)
    if index is None:
        return None
    if likeness(index)[0] < 2 and (unknown := _last_above_data(rows)) is not None:
        return max(unknown, index) if likeness(index)[0] and not is_data(rows[index], rows) else unknown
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
            alike = sum(len(other) == len(row) and is_data(other, below) for other in below)
            if alike >= _MOSTLY * len(below) and not is_data(row, rows):
                return index
    return None


def is_data(row: list[str], rows: list[list[str]]) -> bool:
    """Whether a row is like the others: its label comes again, or it has a number."""
    others = [other for other in rows if other is not row and other != row]
    again = any(cell and [cell] == other[i : i + 1] for i, cell in enumerate(row) for other in others)
    return again or any(re.fullmatch(r"-?\d+([.,]\d+)?", cell) for cell in row)
